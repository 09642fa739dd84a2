"""Fills in the HTML pages for one run and for many. A page needs no other file and no network."""

from collections.abc import Sequence

import jinja2

from arobust.config import keys
from arobust.report import captions, paths, tables, transfer_report
from arobust.report.comparison import Comparison, compare
from arobust.report.plots import comparison_plots, gallery, heat_maps, run_plots
from arobust.report.stored_run import read_run
from arobust.runs.directory import RunDirectory
from arobust.runs.results import Transfer
from arobust.runtime import files

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("arobust.report.render"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    finalize=paths.without_paths,
)
_TEMPLATES.globals |= {"gallery": gallery, "captions": captions, "tables": tables}


def write_run_page(directory: RunDirectory) -> None:
    """Writes a run's own report.html, with all of its evaluations, its weights, its training curves and its config."""
    run = read_run(directory, directory.path.resolve().name)
    # Earlier checkpoints get no section each, but a plot and a table under the newest.
    histories = {table.history[-1].members[0].results.evaluation: table for table in compare([run]) if table.earlier}
    earlier = {row.members[0].results.evaluation for table in histories.values() for row in table.earlier}
    shown = [
        each
        for each in run.evaluations
        if each.results.evaluation not in earlier - {run.evaluations[0].results.evaluation}
    ]
    titles = captions.distinct_titles([each.results for each in shown])
    page = _TEMPLATES.get_template("run.html").render(
        run=run,
        evaluations=zip(titles, shown, strict=True),
        histories=histories,
        by_checkpoint=comparison_plots.accuracy_by_checkpoint,
        config=keys.nested(run.training.settings) if run.training else {},
        plots=run_plots,
    )
    files.write_atomically(directory.report, page)


def comparison_page(comparisons: Sequence[Comparison], left_out: Sequence[str], *, pictures: bool) -> str:
    """Returns the joint report's page. `left_out` has a sentence for each run or file that could not be shown.

    Adversarial examples of a user's own data are shown only with `pictures`.
    """
    template = _TEMPLATES.get_template("comparison.html")
    return template.render(
        comparisons=comparisons, left_out=left_out, pictures=pictures, plots=comparison_plots, heat_maps=heat_maps
    )


def transfer_page(found: Transfer) -> str:
    return _TEMPLATES.get_template("transfer.html").render(
        table=transfer_report.table(found), warnings=transfer_report.warnings(found), heat_map=heat_maps.transfer(found)
    )
