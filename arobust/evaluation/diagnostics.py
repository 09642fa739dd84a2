"""Finds reasons to doubt an evaluation. A broken attack looks like a robust model, so each one is reported."""

import itertools
from collections.abc import Iterable, Mapping

import numpy as np

from arobust.attacks.threats import L1
from arobust.evaluation import masking
from arobust.evaluation.engine.driver import Driver
from arobust.evaluation.engine.progress import Progress
from arobust.evaluation.engine.slots import is_answer
from arobust.evaluation.engine.stages import Column
from arobust.evaluation.model_checks import noise_batch

# AutoAttack warns if Square breaks more than this share of the images after the gradient attacks have had their turn.
MOST_BROKEN_BY_SEARCH = 0.002

# Fewer mistakes than this, all in favour of one class, may be chance on a small test set.
LEAST_MISTAKES = 5
# Fewer images than this cannot tell a poor model from one that guesses.
LEAST_IMAGES_FOR_CHANCE = 100

_RADIUS_ZERO = "the radius is 0, so no attack was run and this is only the clean accuracy. Give a radius above 0."
_IGNORES_INPUT = (
    "The model ignores its input: it gives the same logits for every test image and for random noise, so these figures "
    "say nothing about robustness. Check that its weights were loaded, and that its training did not collapse."
)
_ONE_CLASS = (
    "The model answers class {answer} for every test image, so its accuracy is only that class's share and says "
    "nothing about robustness. Check its weights and its normalisation. If its training collapsed, try a lower "
    "learning rate or a warm-up of the radius."
)
_CHANCE = (
    "The clean accuracy, {accuracy:.1%}, is no better than guessing ({chance:.1%}), so these figures say little about "
    "robustness. Check that the model is trained, and that its normalisation and class order are those of the data."
)
_DIAGNOSTICS = {
    "zero_gradient": (
        "the gradient was exactly zero for {count} images, so gradient attacks could not move them and the accuracy "
        "may be too high. Look for gradient masking: rounding, a saturated activation or a stop_gradient."
    ),
    "nonfinite_gradient": (
        "the gradient was non-finite (NaN or infinite) for {count} images, so the accuracy may be too high. "
        "Look for a sqrt, log or division at zero; jax_debug_nans finds the place."
    ),
    "nonfinite_logits": (
        "the logits were non-finite (a NaN, a +inf, or all -inf) for {count} images. An allowed input with such logits "
        "counts as misclassified. Check the weights, and look for an overflow in the model."
    ),
    "infeasible_point": (
        "for {count} images the attack proposed points outside the radius or outside [0, 1]. Those do not count, so "
        "the accuracy may be too high. Pass each point through self.threat.project."
    ),
    "misleading_gradient": (
        "the loss did not move as the gradient predicted for {count} images. That is a sign of gradient masking, so "
        "they got the whole of AutoAttack, and even so the accuracy may be too high. Look for rounding, a very steep "
        "activation or a stop_gradient, and smooth it or attack it adaptively."
    ),
    "dead_zone": (
        "for {count} images, pixels with a zero gradient mattered once they were moved far enough. Such a dead zone "
        "masks the gradient, so those images got an attack past its edge and the whole of AutoAttack, and even so the "
        "accuracy may be too high. Look for a threshold or a clamp on the pixels, and attack it adaptively."
    ),
    "black_box": (
        "a black-box search such as Square beat the white-box attacks on {count} images. That is a sign of gradient "
        "masking, so the accuracy may be too high. Remove or smooth the model's non-differentiable parts, or attack it "
        "adaptively."
    ),
}
NOT_RANDOM = (
    "The model gave the same logits on different draws, so it does not seem to be randomised, and the suite 'rand' "
    "is weak for it. Draw all of its noise from the key, or use the suite 'fast' or 'autoattack'."
)


def of_collapse(driver: Driver, answers: np.ndarray, constant_logits: np.ndarray | None) -> list[str]:
    """Returns a warning if the model ignores its input, or always answers one class.

    Args:
        driver: Holds the model and the labels.
        answers: By example, the class that the model gave when clean, or -1 for NaN, +inf or all -inf logits.
        constant_logits: The logits that all clean images share, or None if they differ.
    """
    if constant_logits is not None and are_constant(driver.predict(noise_batch(driver)), constant_logits):
        return [_IGNORES_INPUT]
    if answers.min() == answers.max() >= 0 and (answers != driver.labels).sum() >= LEAST_MISTAKES:
        return [_ONE_CLASS.format(answer=answers[0])]
    return []


def are_constant(logits: np.ndarray, first: np.ndarray) -> bool:
    """Returns whether each row of `logits` names a class, and equals `first` but for rounding."""
    return bool(is_answer(logits).all() and np.allclose(logits, first, rtol=1e-6, atol=0))


def of_accuracy(answers: np.ndarray, labels: np.ndarray) -> list[str]:
    """Returns a warning if the clean answers are right no more often than they would be in a random order."""
    if len(labels) < LEAST_IMAGES_FOR_CHANCE or answers.min() < 0:
        return []
    accuracy = (answers == labels).mean()
    chance = (np.bincount(answers, minlength=labels.max() + 1)[labels] / len(labels)).mean()
    bound = chance + 2 * np.sqrt(chance * (1 - chance) / len(labels))
    # Where nearly all images are of one class, even a good model is hardly above chance.
    return [_CHANCE.format(accuracy=accuracy, chance=chance)] if accuracy <= bound < 0.75 else []


def by_example(column: Column, progress: Progress, *, collapsed: bool) -> dict[str, np.ndarray]:
    """Returns, for each diagnostic that has a warning, which examples showed it in this finished column.

    A `collapsed` model (see `of_collapse`) has useless gradients because there is nothing to find. They count as signs
    of masking only if random search did find something.
    """
    by_search = np.zeros_like(progress.unbroken)
    # Only a search that follows a gradient attack can have beaten one.
    for stage in itertools.dropwhile(lambda stage: not any(stage.attack.queries), column.stages):
        if not any(stage.attack.queries) and stage.name in progress.stages:
            by_search |= progress.stages[stage.name].broken | masking.came_nearer(progress, stage.name)
    if collapsed and not by_search.any():
        return {name: seen for name, seen in progress.diagnostics.items() if name != "zero_gradient"}
    # In L1, APGD often stops short of the worst point, so Square can come closer without any masking.
    black_box_wins = masking.black_box_wins(progress) & (not isinstance(column.threat, L1))
    black_box = (by_search | black_box_wins) & (by_search.mean() > MOST_BROKEN_BY_SEARCH or black_box_wins.any())
    masked = {"misleading_gradient": masking.misled(progress), "dead_zone": masking.in_dead_zone(progress)}
    return progress.diagnostics | {"black_box": black_box} | masked


def describe(subject: str, found: Mapping[str, np.ndarray]) -> list[str]:
    """Returns a warning for each diagnostic that any example showed. `subject` names the figure, such as a column."""
    return [f"{subject}: {_DIAGNOSTICS[name].format(count=seen.sum())}" for name, seen in found.items() if seen.any()]


def of_column(column: Column, progress: Progress, others: Iterable[Column], *, collapsed: bool) -> list[str]:
    """Returns the warnings for a finished column: its own notes, and then what its attacks ran into.

    That an attack is weak is no reason for doubt if one of the `others` is a strong one in its norm.
    """
    has_strong = any(each.strength == "standard" and each.threat.name == column.threat.name for each in others)
    own = () if column.strength == "weak" and has_strong else column.notes
    notes = [
        f"{column.name}: {note}" for note in (own if column.threat.eps > 0 or column.is_nearest else [_RADIUS_ZERO])
    ]
    return notes + describe(column.name, by_example(column, progress, collapsed=collapsed))
