"""The `eval` command: attacks a saved run's network, and prints the results."""

from collections.abc import Mapping

from arobust.analysis import training_alarms
from arobust.report.render import terminal
from arobust.runs import checkpoint_choice
from arobust.runs.directory import RunDirectory
from arobust.runs.provenance import Training
from arobust.runs.results import Results
from arobust.runtime import hosts
from arobust.workflows import evaluation
from arobust.workflows import job as jobs


def main(workdir: str, checkpoint: str | None, overrides: Mapping[str, str]) -> None:
    with RunDirectory.open_to_write(workdir) as run:
        job = evaluation.prepare(run, overrides)
        with run.locked():
            results = evaluation.evaluate_and_report(job, jobs.restore_weights(job, checkpoint))
    show(run, results)


def show(run: RunDirectory, results: Results) -> None:
    """Prints the results as a table, and where they are stored."""
    if hosts.is_leader():
        log, training = run.read_metrics(), Training(run.read_settings(), run.read_metadata())
        checkpoint = checkpoint_choice.describe(log, results.step, training.metadata.total_steps)
        alarms = training_alarms.at_step(log, results.step, training.settings)
        terminal.print_results(results, training, checkpoint, alarms.values())
        print("Results:", run.shown(run.evaluations.folder(results.evaluation).results))
        print("Report: ", run.shown(run.report))
