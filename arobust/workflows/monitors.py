"""What is measured and watched while a run trains: accuracies by epoch, the alarms, and the user's callback."""

import functools
import logging
from collections.abc import Callable

from flax import nnx

from arobust import data
from arobust.analysis import training_alarms
from arobust.config.schema import Settings
from arobust.evaluation import suites
from arobust.evaluation.model_checks import UnfitModelError
from arobust.evaluation.suite_runner import run_columns, threat_models
from arobust.training.loop import Listener, Monitor
from arobust.workflows.job import Job, start_evaluator

logger = logging.getLogger(__name__)

Callback = Callable[[dict[str, float]], object]


def monitors(job: Job, radii: dict[str, float]) -> list[Monitor]:
    """Returns the measurements on training, test and validation images, for a run that trains against `radii`."""
    settings, found = job.settings, []
    # A run without an attack is still monitored under one, but its best checkpoint is chosen on clean images.
    attacked = radii or settings.attack.radii
    for name, split in (("train", job.train), ("test", job.test)):
        if split:
            measure = functools.partial(_measure, job, name, split.first(settings.train.monitor_examples), attacked)
            found.append(Monitor(settings.train.monitor_every_epochs, measure))
    if job.validation:
        found.append(Monitor(1, functools.partial(_measure, job, "validation", job.validation, radii)))
    return found


def _measure(job: Job, name: str, split: data.Split, radii: dict[str, float], model: nnx.Module) -> dict[str, float]:
    """Returns the accuracy on unaugmented images: clean, and in the worst case under PGD at `radii`.

    PGD says nothing of a randomised network. One that cannot be evaluated at all can still be trained.
    """
    is_random = suites.is_randomised(job.settings.eval.suite)
    try:
        evaluator = start_evaluator(job._replace(model=model), split, randomised=is_random, show_progress=False)
    except UnfitModelError as error:
        logger.warning("Nothing is measured on the %s images. %s", name, error)
        return {}
    if is_random or not radii:
        return {f"{name}_clean_accuracy": float(evaluator.clean.correct.mean())}
    found = run_columns(evaluator, suites.find("pgd").columns_for(threat_models(radii), evaluator.classes))
    for warning in found.warnings:
        logger.warning("On the %s images, %s", name, warning)
    return {f"{name}_clean_accuracy": found.accuracy["clean"], f"{name}_robust_accuracy": found.accuracy["worst_case"]}


def listener(settings: Settings, callback: Callback | None) -> Listener:
    """Returns a listener that logs each alarm when it begins, and hands each record to `callback`."""
    standing: set[str] = set()

    def listen(log: list[dict[str, float]]) -> None:
        nonlocal standing
        alarms = training_alarms.at_step(log, int(log[-1]["step"]), settings)
        for kind in sorted(alarms.keys() - standing):
            logger.warning("%s", alarms[kind])
        standing = set(alarms)
        if callback:
            callback({name: value for name, value in log[-1].items() if name != "format_version"})

    return listen
