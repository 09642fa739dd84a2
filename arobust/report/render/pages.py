"""The HTML pages, of one run and of many. Each needs no other file and no network."""

from collections.abc import Sequence
from pathlib import Path

import jinja2

from arobust.report import captions, tables
from arobust.report.comparison import Comparison
from arobust.report.plots import comparison_plots, gallery, run_plots
from arobust.runtime import files

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("arobust.report.render"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals |= {"gallery": gallery, "captions": captions, "tables": tables}


def write_run_page(run: Path) -> None:
    def optional(name: str) -> dict | None:
        return files.read_json(run / name) if (run / name).exists() else None

    evaluations = [(path.parent, files.read_json(path)) for path in sorted(run.glob("evaluations/*/results.json"))]
    own, records = optional("results.json"), files.read_json_lines(run / "metrics.jsonl")
    page = _TEMPLATES.get_template("run.html").render(
        name=run.resolve().name,
        config=files.read_json(run / "config.json"),
        facts=files.read_json(run / "run.json"),
        analysis=optional("analysis.json"),
        evaluations=sorted(evaluations, key=lambda pair: pair[1] != own),
        records=records,
        plots=run_plots,
    )
    files.write_atomically(run / "report.html", page)


def comparison_page(comparisons: Sequence[Comparison], left_out: Sequence[str]) -> str:
    template = _TEMPLATES.get_template("comparison.html")
    return template.render(comparisons=comparisons, left_out=left_out, plots=comparison_plots)
