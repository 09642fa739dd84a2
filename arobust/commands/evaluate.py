"""The `eval` command: attacks a saved run's network, and prints the results."""

from collections.abc import Mapping

from arobust.report.render import terminal
from arobust.report.stored_run import read_run
from arobust.runs.directory import RunDirectory
from arobust.runs.results import Results
from arobust.runtime import hosts
from arobust.workflows import evaluation
from arobust.workflows import job as jobs


def main(workdir: str, checkpoint: str | None, trust_code: bool, overrides: Mapping[str, str]) -> None:
    with RunDirectory.open_to_write(workdir) as run:
        job = evaluation.prepare(run, overrides, trust_code=trust_code)
        with run.locked():
            results = evaluation.evaluate_and_report(job, jobs.restore_weights(job, checkpoint))
    show(run, results)


def show(run: RunDirectory, results: Results) -> None:
    """Prints the results as a table, and where they are stored."""
    if hosts.is_leader():
        terminal.print_results(read_run(run, ""), results)
        print("Results:", run.shown(run.evaluations.folder(results.evaluation).results))
        print("Report: ", run.shown(run.report))
