"""The `eval` command: attacks a saved run's network, and prints the results."""

from collections.abc import Mapping
from pathlib import Path

from arobust.errors import UserError
from arobust.report.render import terminal
from arobust.report.stored_run import read_run
from arobust.runs.directory import RunDirectory
from arobust.runs.results import Results
from arobust.runtime import hosts
from arobust.workflows import evaluation


def main(workdir: str, checkpoint: str | None, trust_code: bool, overrides: Mapping[str, str]) -> None:
    if checkpoint and overrides.get("eval.checkpoint", checkpoint) != checkpoint:
        raise UserError("--checkpoint and --config.eval.checkpoint disagree. Keep one of them.")
    overrides = {**overrides, "eval.checkpoint": checkpoint} if checkpoint else overrides
    with RunDirectory.open_to_write(workdir) as run:
        job = evaluation.prepare(run, overrides, trust_code=trust_code)
        with run.locked():
            results = evaluation.evaluate_and_report(job)
    show(run, results)


def show(run: RunDirectory, results: Results) -> None:
    """Prints the results as a table, and where they are stored."""
    if hosts.is_leader():
        terminal.print_results(read_run(run, Path(str(run)).resolve().name), results)
        print("Results:", run.shown(run.evaluations.folder(results.evaluation).results))
        print("Report: ", run.shown(run.report))
