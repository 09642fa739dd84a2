"""The `eval` command: attacks a saved run's network, and updates the run's analysis and report."""

import json
import logging
from collections.abc import Mapping

from arobust.analysis import training_alarms
from arobust.analysis.stored_analysis import analyze_run
from arobust.commands import job as jobs
from arobust.commands.job import Job
from arobust.config import keys, parsing, unused
from arobust.errors import UserError
from arobust.evaluation.stored_evaluation import evaluate_run
from arobust.report.render import pages, terminal
from arobust.runs import checkpoint_choice
from arobust.runs.directory import RunDirectory
from arobust.runs.records import Results
from arobust.runtime import hosts
from arobust.weights import networks, starting_weights

logger = logging.getLogger(__name__)


def main(workdir: str, checkpoint: str | None, overrides: Mapping[str, str]) -> None:
    with RunDirectory.open_to_write(workdir) as run:
        job = _prepare(run, overrides)
        with run.locked():
            results = evaluate_and_report(job, jobs.restore_weights(job, checkpoint))
    show(run, results)


def _prepare(run: RunDirectory, overrides: Mapping[str, str]) -> Job:
    """Builds the run's network and loads its test images. Every host must call it."""
    stored = parsing.to_settings(json.loads(hosts.from_leader(lambda: json.dumps(keys.values(run.read_settings())))))
    class_names = hosts.from_leader(lambda: run.read_facts().class_names)

    def load() -> Job:
        settings = jobs.with_overrides(stored, overrides, allowed=("eval.", "data.dir"))
        model, test = networks.build(settings, len(class_names)), jobs.load_split(settings, "test", class_names)
        jobs.check_classes(test, class_names)
        job = Job(run, settings, model, None, test)
        unused.warn(settings, overrides, jobs.unused_counts(job))
        if hosts.is_leader() and not settings.train.epochs:
            _warn_if_weights_were_replaced(job)
        return job

    job = hosts.on_each(load)
    jobs.check_hosts_agree(job)
    return job


def _warn_if_weights_were_replaced(job: Job) -> None:
    """Warns if `model.weights` is no longer what the run stored, since it is the stored copy that is evaluated."""
    try:
        starting_weights.start(job.model, job.run, job.settings, job.test.class_names)
    except UserError as error:
        logger.warning("%s\nWhat follows is of the weights that the run has stored.", error)


def evaluate_and_report(job: Job, step: int) -> Results:
    """Evaluates the job's network, which holds the weights of `step`. The run must be locked."""
    results = evaluate_run(job.run, job.settings, job.model, step, job.test)

    def report() -> None:
        # The analysis belongs to the run, so it is of its latest weights, and follows its stored settings.
        own = parsing.override(job.run.read_settings(), {"data.dir": job.settings.data.dir})
        if checkpoint_choice.is_last(job.run, step) or job.run.read_analysis() is None:
            analyze_run(job.run, own, job.model, step)
        pages.write_run_page(job.run)

    hosts.from_leader(report)
    return results


def show(run: RunDirectory, results: Results) -> None:
    """Prints the results as a table, and where they are stored."""
    if hosts.is_leader():
        log, settings = run.read_metrics(), run.read_settings()
        checkpoint = checkpoint_choice.describe(log, results.step, run.read_facts().total_steps)
        alarms = training_alarms.at_step(log, results.step, settings)
        terminal.print_results(results, settings.train, checkpoint, alarms.values())
        print("Results:", run.shown(run.evaluation(results.evaluation).results))
        print("Report: ", run.shown(run.report))
