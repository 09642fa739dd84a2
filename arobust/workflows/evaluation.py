"""Attacks a run's network, and updates the run's analysis and report."""

import dataclasses
import functools
import logging
import math
import os
from collections.abc import Mapping

from arobust.analysis.stored_analysis import analyze_run
from arobust.config import parsing, unused
from arobust.config.schema import Settings
from arobust.errors import UserError
from arobust.evaluation import suites
from arobust.evaluation.engine.batch_size import LEAST_BATCH
from arobust.evaluation.stored import corruption_scores, run_evaluation
from arobust.report.render import pages
from arobust.runs import checkpoint_choice, checkpoint_files, metrics, trust
from arobust.runs.directory import RunDirectory
from arobust.runs.results import Results
from arobust.runtime import hosts
from arobust.weights import networks, starting_weights
from arobust.workflows import job as jobs
from arobust.workflows import training
from arobust.workflows.job import Job

logger = logging.getLogger(__name__)


def prepare(run: RunDirectory, overrides: Mapping[str, str], *, trust_code: bool) -> Job:
    """Builds the run's network and loads its test images. Every host must call it."""

    def read() -> str:
        stored = run.read_settings()
        if not trust_code:
            trust.check(run, stored, suites="" if "eval.suite" in overrides else stored.eval.suite)
        if "eval.suite" in overrides:
            trust.remember(stored, parsing.override(stored, overrides).eval.suite)
        return parsing.to_text(stored)

    stored = parsing.from_text(hosts.from_leader(read))
    class_names = hosts.from_leader(lambda: run.read_metadata().class_names)

    def load() -> Job:
        # Under the run's own name and folder, other images would pass for a change, and outdate its evaluations.
        own = {"data.name": stored.data.name, "data.dir": stored.data.dir}
        is_other = any(overrides.get(key, value) != value for key, value in own.items())
        settings = jobs.with_overrides(stored, overrides, ("eval.", *(jobs.TEST_SET_KEYS if is_other else own)))
        model = networks.build(settings, len(class_names))
        job = jobs.on_test_set(run, stored, settings, model, class_names)
        unused.warn(settings, overrides, jobs.unused_counts(job))
        if hosts.is_leader() and not settings.train.epochs:
            starting_weights.start(model, run, stored, job.test)  # which raises if `model.weights` was replaced
        return job

    job = hosts.on_each(load)
    jobs.check_hosts_agree(job)
    return job


def evaluate_and_report(job: Job) -> Results:
    """Evaluates the checkpoints that `eval.checkpoint` names, and returns the newest one's results.

    The run must be locked. Every host must call it.
    """
    steps = hosts.from_leader(lambda: checkpoint_choice.find_steps(job.run, job.settings.eval.checkpoint))
    found: list[Results] = []
    for step in steps:
        if len(steps) > 1:
            logger.info("Checkpoint %d of %d: step %d", len(found) + 1, len(steps), step)
        found.append(_evaluate(job, jobs.restore_weights(job, str(step))))
    return found[0]


def _evaluate(job: Job, step: int) -> Results:
    """Evaluates the job's network, which holds the weights of `step`, and brings the run's other files up to date."""
    run, settings, suite = job.run, job.settings, suites.find(job.settings.eval.suite)
    subject = jobs.subject_of(run, settings, job.model, step, job.test, suite.randomised, job.test_set)
    subset, corrupted = job.test.first(settings.eval.examples or 0), corruption_scores.find(settings, job.test)
    subject.targets = jobs.target_classes(settings, subset)
    start = functools.partial(jobs.start_evaluator, job, subset, randomised=suite.randomised, targets=subject.targets)
    results = run_evaluation.evaluate(run, subject, suite, settings.eval, settings.seed, start, corrupted)

    def report() -> None:
        own = run.read_settings()
        if not job.test_set:
            _update_main_results(run, settings, results)
            # The analysis belongs to the run, so it is of its latest weights, and follows its stored settings.
            if checkpoint_choice.is_last(run, step) or run.read_analysis() is None:
                analyze_run(run, parsing.override(own, {"data.dir": settings.data.dir}), job.model, step)
        is_own = dataclasses.replace(settings.eval, checkpoint=own.eval.checkpoint) == own.eval
        metrics.write_evaluation(run, results, is_own=is_own and not job.test_set)
        pages.write_run_page(run)

    hosts.from_leader(report)
    return results


def _update_main_results(run: RunDirectory, settings: Settings, results: Results) -> None:
    """Makes the top results.json the strongest evaluation at the run's own checkpoint, radii and images."""
    own, store = run.read_settings(), run.evaluations
    wanted = own.eval.radii, checkpoint_choice.headline_step(run, own.eval.checkpoint), not own.eval.targets

    def answers_the_config(each: Results) -> bool:
        return (each.eps, each.step, not each.targets_sha256) == wanted and not each.test_set

    main, is_own = store.read_main(), answers_the_config(results) and settings.eval.examples == own.eval.examples
    # Another data.dir may hold the same images, moved, or another test set. So it replaces no results.
    if is_own and (main is None or settings.data.dir == own.data.dir):
        main = results
    elif main is None and store.main.exists():
        most = own.eval.examples or math.inf
        fitting = [each for each in store.readable_results() if answers_the_config(each) and each.examples <= most]
        main = max(fitting, key=lambda each: each.examples, default=None)
    if main and store.folder(main.evaluation).is_finished():
        store.lead_with(main)
    else:
        store.set_main(None)


def train_and_evaluate(settings: Settings, workdir: str | os.PathLike[str]) -> tuple[RunDirectory, Results]:
    """Trains and evaluates as far as is still needed, and returns the run and its results. Every host must call it."""
    with training.prepared(settings, workdir) as job:
        # Missing files, and a network that cannot be evaluated, show before training.
        hosts.on_each(lambda: corruption_scores.find(job.settings, job.test))
        hosts.from_leader(lambda: _check_checkpoint(job))
        if job.settings.train.epochs and networks.is_factory(job.settings.model.name):
            is_random = suites.is_randomised(job.settings.eval.suite)
            jobs.start_evaluator(job, job.test.first(LEAST_BATCH), randomised=is_random, show_progress=False)
        with job.run.locked():
            training.fit(job)
            return job.run, evaluate_and_report(job)


def _check_checkpoint(job: Job) -> None:
    """Raises if training will not leave the checkpoint that `eval.checkpoint` names."""
    choice = job.settings.eval.checkpoint
    if choice == checkpoint_choice.BEST and not job.validation:
        raise UserError(
            "eval.checkpoint is best, but training holds out no images to choose it on.\n"
            "Set data.validation_examples, such as to 1000, or eval.checkpoint=last."
        )
    kept = training.make_plan(job).kept_checkpoints
    if choice.isdecimal() and int(choice) not in (*kept, *checkpoint_files.saved_steps(job.run.checkpoints)):
        raise UserError(
            f"eval.checkpoint is {choice}, but the run will keep only the steps {', '.join(map(str, kept))}.\n"
            "Choose one of those, or change train.checkpoint_every_epochs and train.keep_checkpoints."
        )
