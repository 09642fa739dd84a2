"""Evaluates one model on one set of images: checks them, classifies the clean images, then runs any columns."""

import contextlib
import dataclasses
import functools
import logging
import time
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import Mesh

from arobust.adapters import inputs, modules
from arobust.adapters.ends import Ends
from arobust.adapters.kinds import adapt
from arobust.attacks import losses
from arobust.errors import UserError
from arobust.evaluation import diagnostics, model_checks
from arobust.evaluation.engine import batch_size as batch_sizes
from arobust.evaluation.engine.driver import Driver, Search
from arobust.evaluation.engine.progress import SKIP, Progress, Storage
from arobust.evaluation.engine.slots import is_answer, is_correct
from arobust.evaluation.engine.stages import MOST_TARGETS, Clean, Column, Stage
from arobust.runs import records
from arobust.runs.columns import ColumnInfo
from arobust.runtime import devices, stopping
from arobust.runtime.progress import progress_bar
from arobust.runtime.rendezvous import Rendezvous, StoppedTogether

logger = logging.getLogger(__name__)

SAVE_EVERY_SECONDS = 30.0
_THROUGH_LOGITS = "The model returns probabilities, so the attacks undo its final %s."


@dataclasses.dataclass
class Evaluator:
    """Attacks a model and a set of images that have passed their checks. Make one with `Evaluator.start`."""

    driver: Driver  # puts batches through the model
    clean: Clean  # the model's answers on the clean images
    answers: np.ndarray  # by example, the class that it gave, or -1 for NaN, +inf or all -inf logits
    clean_passes: np.ndarray  # the forward and backward passes that those answers and the checks took
    warnings: list[str]  # reasons to doubt any figure of this model, found before attacking it
    collapsed: bool  # whether the model ignores its input or always answers one class
    is_not_random: bool  # whether it is attacked as a randomised model, but is none
    show_progress: bool  # whether to show progress bars, and log a line for each finished stage
    saves_on_stop: bool  # whether SIGTERM and Ctrl-C wait until all hosts have come to the same place and saved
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
        ends: Ends = Ends(),  # noqa: B008 (it is frozen)
        targets: Any = None,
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
        mesh, is_highest = mesh or devices.data_mesh(), search_precision == "highest"
        seen = (images.shape[0], ends.size, ends.size, 3) if ends.size else images.shape  # what the model is given
        shape = (batch_sizes.choose(batch_size, seen, mesh.size, None), *images.shape[1:])
        classifier = adapt(
            model, shape, offered_mesh=mesh, randomised=randomised, seed=seed, searches_at_highest=is_highest, ends=ends
        )
        if batch_size and not modules.is_built_in(model):
            classifier = classifier.for_batches_of(batch_size)
        if ends.size and classifier.is_on_cpu:  # An accelerator's batch is sized by measuring the model.
            batch_size = shape[0]
        inputs.check_labels(labels, classifier.classes)
        required = None if targets is None else inputs.checked_targets(np.asarray(targets), labels, classifier.classes)
        driver = Driver(classifier, images, labels.astype(np.int32), batch_size, seed, required)
        clean, answers, constant_logits, summary = _judge_clean(driver, saves_on_stop)
        if last_layer := model_checks.find_last_layer(summary, driver):
            logger.log(logging.INFO if show_progress else logging.DEBUG, _THROUGH_LOGITS, last_layer)
            classifier = dataclasses.replace(
                classifier, ends=dataclasses.replace(classifier.ends, last_layer=last_layer)
            )
            driver = Driver(classifier, images, driver.labels, batch_size, seed, required)
            clean, answers, constant_logits, _ = _judge_clean(driver, saves_on_stop)
        warnings = diagnostics.describe("clean", {"nonfinite_logits": answers < 0})
        if not randomised:
            model_checks.check_deterministic(driver)
        if is_not_random := randomised and not model_checks.is_random(driver):
            warnings.append(diagnostics.NOT_RANDOM)
        collapse = diagnostics.of_collapse(driver, answers, constant_logits)
        warnings += collapse or diagnostics.of_accuracy(answers, driver.labels)
        about = warnings, bool(collapse), is_not_random
        return cls(driver, clean, answers, driver.passes.copy(), *about, show_progress, saves_on_stop)

    @property
    def classes(self) -> int:
        return self.driver.classifier.classes

    def info(self, column: Column) -> ColumnInfo:
        """Returns what the column's figure means for this model. `rand` is strong only against a randomised one."""
        strength = "upper_bound" if self.is_not_random else column.strength
        return records.replace(column.info, strength=strength, is_targeted=self.driver.required is not None)

    @functools.cached_property
    def _partners(self) -> np.ndarray:
        """By example, a test image with another answer, of its likeliest wrong class if possible, or else itself."""
        first = np.full(self.classes + 1, -1)  # by class, the first image with that answer
        first[self.answers[::-1]] = np.arange(len(self.answers))[::-1]
        labels, partners = self.clean.labels, np.arange(len(self.answers))
        others = np.unique(self.answers)[-2:] if self.driver.required is None else np.zeros(0, int)
        for wanted in (*others, *self.clean.target_classes[::-1]):
            partners = np.where((wanted != labels) & (first[wanted] >= 0), first[wanted], partners)
        return partners

    def attack(self, column: Column, storage: Storage | None = None, unbroken: np.ndarray | None = None) -> Progress:
        """Runs the column's stages, or resumes them from `storage`, and returns its progress. Every host must call it.

        `unbroken` marks the examples to attack, by default all that are correct when clean.
        """
        unbroken = self.clean.correct if unbroken is None else unbroken
        progress = Progress.open(unbroken, self.driver.images.shape[1:], storage)
        with stopping.deferred() if self.saves_on_stop else contextlib.nullcontext():
            for stage in column.stages if column.threat.eps > 0 or column.is_nearest else ():
                if stage.name not in progress.stages:
                    targets, required = stage.choose_targets(self.clean, progress), self.driver.required
                    targets = targets if required is None else np.where(targets == SKIP, SKIP, required)
                    among = unbroken if stage.goal == "smallest" else progress.unbroken & (column.threat.eps > 0)
                    progress.begin(stage.name, targets, among)
                if progress.open_trials(stage.name, stage.goal).any():
                    self._run(column, stage, progress, ~unbroken)
            progress.save()
            if self.saves_on_stop:
                _stop_if_asked(Rendezvous(), progress)
        return progress

    def _run(self, column: Column, stage: Stage, progress: Progress, spared: np.ndarray) -> None:
        """Runs a stage's open trials, while it shows progress, saves now and then, and obeys signals.

        `spared` marks the examples that are not under attack. If any of those is correct, no accuracy can be shown.
        """

        def accuracy() -> str:
            if (spared & self.clean.correct).any():
                return f"{progress.unbroken.sum():,} of a sample of {(~spared).sum():,} are left"
            return f"accuracy so far {progress.unbroken.mean():.1%}"

        waiting, earlier_passes = progress.open_trials(stage.name, stage.goal), progress.passes - self.driver.passes
        total, title = int(waiting.sum()), f"{column.name}: {stage.title or stage.name}"
        search = Search(progress.distances(before=stage.name), self._partners) if column.is_nearest else None
        shown, rendezvous = time.monotonic(), Rendezvous()
        place = (
            f" (stage {[each.name for each in column.stages].index(stage.name) + 1} of at most {len(column.stages)})"
        )
        with progress_bar(title + place * (len(column.stages) > 1), total, "trial", show=self.show_progress) as bar:

            def show(in_slots: float) -> None:
                bar.set_postfix_str(accuracy(), refresh=False)
                bar.update(total - int(progress.open_trials(stage.name, stage.goal).sum() - in_slots) - bar.n)

            for ended, in_slots in self.driver.run(stage, progress.stages[stage.name].targets, waiting, search):
                for outcome in ended:
                    progress.record(stage.name, outcome, column.threat.eps)
                progress.passes, now = earlier_passes + self.driver.passes, time.monotonic()
                if now - shown > 0.2:
                    shown = now
                    show(in_slots)
                if now - self._saved_at >= SAVE_EVERY_SECONDS:
                    self._saved_at = now
                    progress.save()
                if self.saves_on_stop:
                    _stop_if_asked(rendezvous, progress)
            show(0)
        if self.show_progress:
            logger.info("%s: broke %d of the images; %s", title, progress.stages[stage.name].broken.sum(), accuracy())


def _stop_if_asked(rendezvous: Rendezvous, progress: Progress | None = None) -> None:
    """Saves the progress and raises `Stopped` if any host has received a signal. Every host must call it."""
    if signal := rendezvous.all_reduce()[0]:
        if progress is not None:
            progress.save()
        raise StoppedTogether(signal)


def _judge_clean(driver: Driver, obeys_signals: bool) -> tuple[Clean, np.ndarray, np.ndarray | None, np.ndarray]:
    """Checks and classifies the clean images.

    Returns:
        The verdicts and target classes; the `answers`; the logits that all images share, or None if they differ; and
        the outputs as `model_checks.summarise` gives them.
    """
    parts, constant_logits, rendezvous = [], None, Rendezvous()
    classes, answers, summaries = driver.classifier.classes, list[np.ndarray](), []
    for examples in driver.batches():
        pixels, labels = driver.own_pixels(examples), driver.labels[examples]
        if obeys_signals:
            _stop_if_asked(rendezvous)
        logits = driver.predict(pixels, examples=examples)
        constant_logits = constant_logits if answers else logits[0]
        if constant_logits is not None and not diagnostics.are_constant(logits, constant_logits):
            constant_logits = None
        answers.append(np.where(is_answer(logits), logits.argmax(-1), -1))
        summaries.append(model_checks.summarise(logits))
        usable = np.where(is_answer(logits)[:, None], np.where(np.isneginf(logits), losses.RULED_OUT, logits), 0)
        own = np.arange(classes) == labels[:, None]
        margins = np.where(own, -np.inf, usable - usable[own][:, None])
        nearest = np.argsort(-margins, kind="stable")[:, : min(classes - 1, MOST_TARGETS)]
        if driver.required is not None:
            nearest = driver.required[examples, None]
            margins = usable - np.where(np.arange(classes) == nearest, -np.inf, usable).max(1, keepdims=True)
        parts.append((labels, is_correct(logits, labels), nearest.T, np.take_along_axis(margins, nearest, 1).T))
    clean = Clean._make(
        [*(np.concatenate(field, axis=-1) for field in zip(*parts, strict=True)), driver.required is not None]
    )
    return clean, np.concatenate(answers), constant_logits, np.concatenate(summaries, axis=1)
