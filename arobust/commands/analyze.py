"""The `analyze` command: measures the sparsity and norms of a saved run's weights."""

from collections.abc import Mapping

from arobust.analysis.stored_analysis import analyze_run
from arobust.report.render import pages, terminal
from arobust.runs import trust
from arobust.runs.directory import RunDirectory
from arobust.weights import networks
from arobust.workflows import job as jobs


def main(workdir: str, checkpoint: str | None, trust_code: bool, overrides: Mapping[str, str]) -> None:
    with RunDirectory.open_to_write(workdir) as run:
        allowed = ("data.dir", "eval.eps.linf", "eval.examples")
        settings = jobs.with_overrides(run.read_settings(), overrides, allowed)
        if not trust_code:
            trust.check(run, settings)
        with run.locked():
            analysis = analyze_run(run, settings, *networks.restore(run, None, checkpoint))
            pages.write_run_page(run)
    terminal.print_analysis(analysis)
    print("Layer by layer:", run.shown(run.analysis), "and", run.report.name, "beside it")
