"""Attacks a run's network, and updates the run's analysis and report."""

import functools
import json
import logging
import os
from collections.abc import Collection, Mapping

from arobust.analysis.stored_analysis import analyze_run
from arobust.config import keys, parsing, unused
from arobust.config.schema import Settings
from arobust.errors import UserError
from arobust.evaluation import suites
from arobust.evaluation.stored import corruption_scores, run_evaluation
from arobust.report.render import pages
from arobust.runs import checkpoint_choice
from arobust.runs.directory import RunDirectory
from arobust.runs.results import Results
from arobust.runtime import hosts
from arobust.weights import networks, starting_weights
from arobust.workflows import job as jobs
from arobust.workflows import training
from arobust.workflows.job import Job

logger = logging.getLogger(__name__)


def prepare(run: RunDirectory, overrides: Mapping[str, str]) -> Job:
    """Builds the run's network and loads its test images. Every host must call it."""
    stored = parsing.to_settings(json.loads(hosts.from_leader(lambda: json.dumps(keys.values(run.read_settings())))))
    class_names = hosts.from_leader(lambda: run.read_metadata().class_names)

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
    settings, suite = job.settings, suites.find(job.settings.eval.suite)
    subject = jobs.subject_of(job.run, settings, job.model, step, job.test, suite.randomised)
    subset, corrupted = job.test.first(settings.eval.examples or 0), corruption_scores.find(settings, job.test)
    start = functools.partial(jobs.start_evaluator, job.model, subset, settings, randomised=suite.randomised)
    results = run_evaluation.evaluate(job.run, subject, suite, settings.eval, settings.seed, start, corrupted)

    def report() -> None:
        _update_main_results(job.run, settings, results)
        # The analysis belongs to the run, so it is of its latest weights, and follows its stored settings.
        own = parsing.override(job.run.read_settings(), {"data.dir": job.settings.data.dir})
        if checkpoint_choice.is_last(job.run, step) or job.run.read_analysis() is None:
            analyze_run(job.run, own, job.model, step)
        pages.write_run_page(job.run)

    hosts.from_leader(report)
    return results


def _update_main_results(run: RunDirectory, settings: Settings, results: Results) -> None:
    """Copies the results to the top results.json if they match the run's stored `eval` section, last step and data."""
    own, final_step, store = run.read_settings(), run.read_metadata().total_steps, run.evaluations

    def answers_the_config(each: Results) -> bool:
        return each.answers(own.eval) and each.step == final_step

    main, is_own = store.read_main(), answers_the_config(results) and settings.eval.examples == own.eval.examples
    # Another data.dir may hold the same images, moved, or another test set. So it replaces no results.
    is_own &= main is None or settings.data.dir == own.data.dir
    if is_own or (main and main.evaluation == results.evaluation):  # The latter may have gained curves or corruptions.
        store.set_main(store.folder(results.evaluation))
    elif main is None and store.main.exists():
        finished = (folder.read_results() for folder in store.finished())
        fitting = [
            each for each in finished if answers_the_config(each) and each.examples <= (own.eval.examples or 1e18)
        ]
        best = max(fitting, key=lambda each: (each.examples, each.suite_revision), default=None)
        store.set_main(store.folder(best.evaluation) if best else None)


def train_and_evaluate(
    settings: Settings, workdir: str | os.PathLike[str], overridden: Collection[str]
) -> tuple[RunDirectory, Results]:
    """Trains and evaluates as far as is still needed, and returns the run and its results. Every host must call it."""
    with training.prepared(settings, workdir, overridden=overridden) as job:
        hosts.on_each(lambda: corruption_scores.find(job.settings, job.test))  # Missing files show before training.
        with job.run.locked():
            training.fit(job)
            return job.run, evaluate_and_report(job, training.make_plan(job).total_steps)
