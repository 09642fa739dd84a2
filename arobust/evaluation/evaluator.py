"""Evaluates one model on one set of images: checks them, classifies the clean images, then runs any columns."""

import contextlib
import dataclasses
import logging
import time
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import Mesh

from arobust.attacks import inputs, losses
from arobust.errors import UserError
from arobust.evaluation import diagnostics
from arobust.evaluation.engine.driver import Driver
from arobust.evaluation.engine.ledger import Ledger, Storage
from arobust.evaluation.engine.make_driver import make_driver
from arobust.evaluation.engine.slots import is_answer, is_correct
from arobust.evaluation.engine.stages import MOST_TARGETS, Clean, Column, Stage
from arobust.runtime import devices, stopping
from arobust.runtime.progress import progress_bar
from arobust.runtime.rendezvous import Rendezvous, StoppedTogether

logger = logging.getLogger(__name__)

SAVE_EVERY_SECONDS = 30.0


@dataclasses.dataclass
class Evaluator:
    """Attacks a model and a set of images that have passed their checks. Make one with `Evaluator.start`.

    Attributes:
        driver: Puts batches through the model.
        classes: The number of logits that the model gives.
        clean: The model's answers on the clean images.
        warnings: Reasons to doubt any figure of this model, found before attacking it.
        collapsed: Whether the model ignores its input or always answers one class.
        show_progress: Whether to show progress bars, and log a line for each finished stage.
        saves_on_stop: Whether SIGTERM and Ctrl-C wait until all hosts have come to the same place and saved.
        randomised: Whether the model's answers are random, as the suite `rand` takes them to be.
    """

    driver: Driver
    classes: int
    clean: Clean
    warnings: list[str]
    collapsed: bool
    show_progress: bool
    saves_on_stop: bool
    randomised: bool
    _saved_at: float = dataclasses.field(default_factory=time.monotonic)

    @classmethod
    def start(
        cls,
        model: Any,
        images: Any,
        labels: Any,
        *,
        batch_size: int | None,
        seed: int,
        mesh: Mesh | None = None,
        show_progress: bool = True,
        saves_on_stop: bool = False,
        randomised: bool = False,
        search_precision: str = "default",
    ) -> Self:
        """Checks the inputs and classifies the clean images. Every host must call it.

        The arguments are those of `arobust.evaluate` and this class's attributes. `mesh` defaults to all local devices.
        """
        if batch_size is not None and batch_size < 1:
            raise UserError(f"batch_size must be at least 1, or None to let arobust choose. It is {batch_size}.")
        # What has a NumPy dtype is indexed as it is, so a memory map or a decoder is read batch by batch.
        images = images if isinstance(getattr(images, "dtype", None), np.dtype) else np.asarray(images)
        images, labels = jax.device_get(images), inputs.flat_labels(np.asarray(labels))
        inputs.check_layout(images, labels)
        options: dict[str, Any] = {"batch_size": batch_size, "seed": seed, "mesh": mesh or devices.data_mesh()}
        driver, classes = make_driver(model, images, labels.astype(np.int32), randomised=randomised, **options)
        inputs.check_labels(labels, classes)
        driver.searches_at_highest = search_precision == "highest"
        clean, answers, constant_logits = _judge_clean(driver, classes, saves_on_stop)
        warnings = diagnostics.describe_symptoms("clean", {"nonfinite_logits": answers < 0})
        warnings += diagnostics.of_randomised_model(driver) if randomised else diagnostics.of_model(model, driver)
        collapse = diagnostics.of_collapse(driver, answers, constant_logits)
        warnings += collapse or diagnostics.of_accuracy(answers, driver.labels)
        return cls(driver, classes, clean, warnings, bool(collapse), show_progress, saves_on_stop, randomised)

    def attack(self, column: Column, storage: Storage | None = None, unbroken: np.ndarray | None = None) -> Ledger:
        """Runs the column's stages, or resumes them from `storage`, and returns its ledger. Every host must call it.

        `unbroken` marks the examples to attack, by default all that are correct when clean.
        """
        unbroken = self.clean.correct if unbroken is None else unbroken
        ledger, spared = Ledger.open(unbroken, self.driver.images.shape[1:], storage), self.clean.correct & ~unbroken
        with stopping.deferred() if self.saves_on_stop else contextlib.nullcontext():
            for stage in column.stages if column.threat.eps > 0 else ():
                if stage.name not in ledger.stages:
                    ledger.begin(stage.name, stage.choose_targets(self.clean, ledger))
                if ledger.open_trials(stage.name).any():
                    self._run(f"{column.name}: {stage.name}", stage, ledger, spared)
            ledger.save()
            if self.saves_on_stop:
                _stop_if_asked(Rendezvous(), ledger)
        return ledger

    def _run(self, title: str, stage: Stage, ledger: Ledger, spared: np.ndarray) -> None:
        """Runs a stage's open trials, while it shows progress, saves now and then, and obeys signals.

        `spared` marks the correct examples that are not under attack, which count towards the accuracy that is shown.
        """

        def accuracy() -> str:
            return f"accuracy so far {(ledger.unbroken | spared).mean():.1%}"

        total = int(ledger.open_trials(stage.name).sum())
        shown, rendezvous = time.monotonic(), Rendezvous()
        with progress_bar(title, total, "trial", show=self.show_progress) as bar:

            def show(in_slots: float) -> None:
                bar.set_postfix_str(accuracy(), refresh=False)
                bar.update(total - int(ledger.open_trials(stage.name).sum() - in_slots) - bar.n)

            for in_slots in self.driver.run(stage, ledger):
                now = time.monotonic()
                if now - shown > 0.2:
                    shown = now
                    show(in_slots)
                if now - self._saved_at >= SAVE_EVERY_SECONDS:
                    self._saved_at = now
                    ledger.save()
                if self.saves_on_stop:
                    _stop_if_asked(rendezvous, ledger)
            show(0)
        if self.show_progress:
            logger.info("%s broke %d of the images; %s", title, ledger.stages[stage.name].broken.sum(), accuracy())


def _stop_if_asked(rendezvous: Rendezvous, ledger: Ledger | None = None) -> None:
    """Saves the ledger and raises `Stopped` if any host has received a signal. Every host must call it."""
    if signal := rendezvous.all_reduce()[0]:
        if ledger is not None:
            ledger.save()
        raise StoppedTogether(signal)


def _judge_clean(driver: Driver, classes: int, obeys_signals: bool) -> tuple[Clean, np.ndarray, np.ndarray | None]:
    """Checks and classifies the clean images.

    Returns:
        The verdicts and rivals; each image's class, or -1 for NaN, +inf or all -inf logits; and the logits that all
        images share, or None if they differ.
    """
    parts, constant_logits, rendezvous = [], None, Rendezvous()
    answers: list[np.ndarray] = []
    for examples in driver.batches():
        pixels, labels = driver.own_pixels(examples), driver.labels[examples]
        inputs.check_pixels(pixels)
        if obeys_signals:
            _stop_if_asked(rendezvous)
        logits = driver.predict(pixels, examples=examples)
        constant_logits = constant_logits if answers else logits[0]
        if constant_logits is not None and not diagnostics.are_constant(logits, constant_logits):
            constant_logits = None
        answers.append(np.where(is_answer(logits), logits.argmax(-1), -1))
        usable = np.where(is_answer(logits)[:, None], np.where(np.isneginf(logits), losses.RULED_OUT, logits), 0)
        own = np.arange(classes) == labels[:, None]
        leads = np.where(own, -np.inf, usable - usable[own][:, None])
        rivals = np.argsort(-leads, kind="stable")[:, : min(classes - 1, MOST_TARGETS)]
        parts.append((labels, is_correct(logits, labels), rivals.T, np.take_along_axis(leads, rivals, 1).T))
    clean = Clean(*(np.concatenate(field, axis=-1) for field in zip(*parts, strict=True)))
    return clean, np.concatenate(answers), constant_logits
