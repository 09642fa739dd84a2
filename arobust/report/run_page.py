"""A run's `report.html`: one page that needs no other file and no network."""

from pathlib import Path

import jinja2

from arobust import files
from arobust.report import plots, tables

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("arobust.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def write_run_page(run: Path) -> None:
    evaluations = [files.read_json(path) for path in sorted(run.glob("evaluations/*/results.json"))]
    own = files.read_json(run / "results.json") if (run / "results.json").exists() else None
    evaluations.sort(key=lambda results: results != own)
    records = files.read_json_lines(run / "metrics.jsonl")
    page = _TEMPLATES.get_template("run.html").render(
        name=run.resolve().name,
        config=files.read_json(run / "config.json"),
        facts=files.read_json(run / "run.json"),
        evaluations=evaluations,
        curves=plots.training_curves(records) if records else None,
        monitored=[record for record in records if "test_robust_accuracy" in record],
        tables=tables,
        plots=plots,
    )
    files.write_atomically(run / "report.html", page)
