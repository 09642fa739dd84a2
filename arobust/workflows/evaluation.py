"""Attacks a run's network, and updates the run's analysis and report."""

import functools
import math
import os
from collections.abc import Mapping

from arobust.analysis.stored_analysis import analyze_run
from arobust.config import parsing, unused
from arobust.config.schema import Settings
from arobust.evaluation import suites
from arobust.evaluation.engine.batch_size import LEAST_BATCH
from arobust.evaluation.stored import corruption_scores, run_evaluation
from arobust.report.render import pages
from arobust.runs import checkpoint_choice, trust
from arobust.runs.directory import RunDirectory
from arobust.runs.results import Results
from arobust.runtime import hosts
from arobust.weights import networks, starting_weights
from arobust.workflows import job as jobs
from arobust.workflows import training
from arobust.workflows.job import Job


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
        settings = jobs.with_overrides(stored, overrides, allowed=("eval.", "data.dir"))
        model, test = networks.build(settings, len(class_names)), jobs.load_split(settings, "test", class_names)
        jobs.check_classes(test, class_names)
        job = Job(run, settings, model, None, test)
        unused.warn(settings, overrides, jobs.unused_counts(job))
        if hosts.is_leader() and not settings.train.epochs:
            starting_weights.start(model, run, settings, test)  # which raises if `model.weights` was replaced
        return job

    job = hosts.on_each(load)
    jobs.check_hosts_agree(job)
    return job


def evaluate_and_report(job: Job, step: int) -> Results:
    """Evaluates the job's network, which holds the weights of `step`. The run must be locked."""
    settings, suite = job.settings, suites.find(job.settings.eval.suite)
    subject = jobs.subject_of(job.run, settings, job.model, step, job.test, suite.randomised)
    subset, corrupted = job.test.first(settings.eval.examples or 0), corruption_scores.find(settings, job.test)
    subject.targets = jobs.target_classes(settings, subset)
    start = functools.partial(jobs.start_evaluator, job, subset, randomised=suite.randomised, targets=subject.targets)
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
    """Makes the top results.json the strongest evaluation of the final weights, at the run's own radii and images."""
    own, final_step, store = run.read_settings(), run.read_metadata().total_steps, run.evaluations

    def answers_the_config(each: Results) -> bool:
        return (each.eps, each.step, not each.targets_sha256) == (own.eval.radii, final_step, not own.eval.targets)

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
        if job.settings.train.epochs and networks.is_factory(job.settings.model.name):
            is_random = suites.is_randomised(job.settings.eval.suite)
            jobs.start_evaluator(job, job.test.first(LEAST_BATCH), randomised=is_random, show_progress=False)
        with job.run.locked():
            training.fit(job)
            return job.run, evaluate_and_report(job, training.make_plan(job).total_steps)
