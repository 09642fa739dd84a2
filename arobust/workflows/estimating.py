"""Predicts the time and the memory of runs that share a network, from a few real steps and attack rounds."""

import dataclasses
import functools
import math
import tempfile
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from arobust.attacks.threats import NormBall
from arobust.config import keys, parsing
from arobust.config.schema import Settings
from arobust.evaluation import cost as evaluation_cost
from arobust.evaluation import suites
from arobust.evaluation.suite_runner import threat_models
from arobust.evaluation.suites import distance
from arobust.runs.checkpoint_choice import ALL
from arobust.runtime import memory
from arobust.training import cost as training_cost
from arobust.workflows import job as jobs
from arobust.workflows import training
from arobust.workflows.job import Job

# The keys that change the time of every pass through the network, and those that change only a training step's.
_OF_NETWORK = ("model.", "data.", "eval.batch_size", "eval.search_precision")
_OF_STEP = (
    *("train.method", "train.options", "train.awp_gamma", "train.cutmix", "train.freeze", "train.batch_size"),
    *("train.accumulation_steps", "optimizer.name", "attack.norm", "attack.steps", "attack.mode", "attack.warmup"),
)
_TIMED_IMAGES = 512
_SURVIVING_THE_MONITOR = 0.5
_CORRUPTED_SETS = 15 * 5


class Estimate(NamedTuple):
    """What one run is predicted to take."""

    train_seconds: float
    eval_seconds: tuple[float, float]  # if every image breaks at once, and if all survive
    peak_bytes: int  # of the process, or on one accelerator
    accumulation_steps: int  # the config's or, if its batch does not fit, a number that does
    devices: str


def network_of(settings: Settings) -> str:
    """Returns a text that is the same for runs whose network and data need timing only once."""
    return _values(settings, _OF_NETWORK)


def estimate(runs: Sequence[Sequence[Settings]]) -> list[Estimate]:
    """Returns an estimate for each run, which is given as the settings of each of its evaluations.

    The runs must agree in `network_of`. The peak is that of this process, so it should have done nothing else.
    """
    timed: dict[str, tuple[Job, float, training_cost.StepCost | None]] = {}
    for settings, *_ in runs:
        if (kind := _step_of(settings)) not in timed:
            timed[kind] = _time_training(settings)
    job = next(iter(timed.values()))[0]
    examples = max(each.eval.examples or len(job.test) for run in runs for each in run)
    begun, is_random = time.monotonic(), suites.is_randomised(job.settings.eval.suite)
    driver = jobs.start_evaluator(
        job, job.test.first(min(examples, _TIMED_IMAGES)), randomised=is_random, show_progress=False
    ).driver
    starting, rates, found = time.monotonic() - begun, evaluation_cost.measure(driver), []
    for run in runs:
        job, loading, step = timed[_step_of(run[0])]
        job = job._replace(settings=dataclasses.replace(run[0], data=job.settings.data))
        seconds = loading + step.of_training(training.make_plan(job)) + _monitoring(job, rates, starting) if step else 0
        ranges = [
            _evaluating(job._replace(settings=each), rates, starting + loading * (each is not run[0] or not step))
            for each in run
        ]
        least, most = map(sum, zip(*ranges, strict=True))
        parts = step.accumulation_steps if step else run[0].train.accumulation_steps
        found.append(Estimate(seconds, (least, most), memory.peak_bytes(), parts, driver.classifier.describe_devices()))
    return found


def estimate_from_text(runs: list[list[str]]) -> list[Any]:
    """Does what `estimate` does for another process, with settings from `parsing.to_text`."""
    return estimate([[parsing.from_text(each) for each in run] for run in runs])


def _step_of(settings: Settings) -> str:
    """Returns a text that is the same for runs of one network whose step needs timing only once."""
    return _values(settings, _OF_STEP) + str(not settings.train.epochs)


def _values(settings: Settings, prefixes: tuple[str, ...]) -> str:
    return repr({key: value for key, value in keys.values(settings).items() if key.startswith(prefixes)})


def _time_training(settings: Settings) -> tuple[Job, float, training_cost.StepCost | None]:
    """Returns the job, the seconds that it took to load, and the cost of its step if it trains."""
    begun = time.monotonic()
    with tempfile.TemporaryDirectory() as unused, training.prepared(settings, unused) as job:
        loading, plan = time.monotonic() - begun, training.make_plan(job)
        if not plan.total_steps:
            return job, loading, None
        batches = functools.partial(training.batches, job)
        return job, loading, training_cost.measure(job.model, plan, training.mesh_of(settings), batches)


def _monitoring(job: Job, rates: evaluation_cost.Rates, starting: float) -> float:
    """Returns the seconds in which training measures its accuracies by epoch."""
    train, radii = job.settings.train, training.make_plan(job).radii
    times = train.monitor_every_epochs and math.ceil(train.epochs / train.monitor_every_epochs)
    images = times * sum(min(train.monitor_examples, len(split or ())) for split in (job.train, job.test))
    images += train.epochs * len(job.validation or ())
    threats, classes = threat_models(radii or job.settings.attack.radii), len(job.test.class_names)
    least, most = evaluation_cost.seconds_range(
        suites.find("pgd").columns_for(threats, classes), rates, images, classes
    )
    return images and starting + len(threats) * rates.compiling + least + _SURVIVING_THE_MONITOR * (most - least)


def _evaluating(job: Job, rates: evaluation_cost.Rates, starting: float) -> tuple[float, float]:
    options, classes = job.settings.eval, len(job.test.class_names)
    threats, examples = threat_models(options.radii), min(options.examples or len(job.test), len(job.test))
    columns = suites.find(options.suite).columns_for(threats, classes)
    if options.curves and not any(column.is_nearest for column in columns):
        columns += [each for ball in threats if isinstance(ball, NormBall) for each in distance.columns(ball, classes)]
    checkpoints = len(training.make_plan(job).kept_checkpoints) if options.checkpoint == ALL else 1
    corrupted = options.corruptions * _CORRUPTED_SETS * examples * rates.forward
    attacking = evaluation_cost.seconds_range(columns, rates, examples, classes)
    least, most = (
        starting + compiling + checkpoints * (seconds + corrupted)
        for seconds, compiling in zip(attacking, evaluation_cost.compiling_range(columns, rates, classes), strict=True)
    )
    return least, most
