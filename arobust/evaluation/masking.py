"""Finds the images whose gradient cannot be trusted (gradient masking), from a column's progress.

It reads three stages of the `fast` suite. `CHECK` measures each image's gradient (see `attacks/gradient_check.py`).
`PROBE` runs a short random search on a sample of the images that passed, in case the check itself was fooled. Both
give an image a single trial, which nothing cuts short, so no answer depends on the batch size or on resuming.
`WAKE` attacks the pixels that the check found hidden (see `attacks/dead_zones.py`). Only a success cuts it short.
Outside Linf, L2 and L1 there is only the probe.
"""

import numpy as np

from arobust.evaluation.engine.progress import SKIP, Progress

CHECK = "gradient check"
PROBE = "square probe"
WAKE = "wake"

# An image fails the check if its gradient leaves more than these shares of the loss's change unexplained, on random
# moves or on moves up the gradient. Networks without masking stay below both.
FAILING_ERRORS = np.array([0.5, 0.4])
# Once failures are too common to be chance, the model has a flaw, and a much smaller error may be a sign of it.
COMMON = 0.02
DOUBTFUL_ERROR = 0.1
# An error this large is no chance even on a single image: the gradient explains next to nothing.
GROSS_ERROR = 0.9
# The probe has beaten the gradients if it came closer than they did on more than this share of its images.
MOST_BLACK_BOX_WINS = 0.1
# An image gets the attack on dead zones if over this share of its gradient is hidden.
MOST_HIDDEN = 0.02
# That attack has found a dead zone if it closes over this share of the gap that the others left.
LEAST_WAKING_GAIN = 0.05
# Any second attack is lucky now and then. With the first of these shares hidden it is no luck if it is common, and
# with the second not even on a single image.
MUCH_HIDDEN, GROSSLY_HIDDEN = 0.1, 0.25
# A search without gradients has beaten them if its distance is under this share of theirs.
CLEARLY_NEARER = 0.9


def masked_examples(progress: Progress) -> np.ndarray:
    """Returns, by example, whether its gradient is in doubt: zero, not finite, or not borne out by the check."""
    broken_gradient = progress.diagnostics["zero_gradient"] | progress.diagnostics["nonfinite_gradient"]
    if CHECK not in progress.stages:
        return broken_gradient
    errors = progress.gradient_errors
    failed = _exceed(errors, FAILING_ERRORS)
    if _is_common(failed, progress):
        failed = _exceed(errors, DOUBTFUL_ERROR)
    flat = np.isnan(errors).all(axis=1) & progress.unbroken  # An image that broke at once has no errors either.
    return _checked(progress) & (failed | flat | broken_gradient)


def misled(progress: Progress) -> np.ndarray:
    """Returns, by example, whether its gradient is so clearly wrong that the user must be told.

    That is so if steps up the gradient did not do as it predicted, or if the image failed the check and then broke.
    Errors on random moves do not count for a survivor, since the rounding of a half-precision model causes them too.
    """
    if CHECK not in progress.stages:
        return np.zeros_like(progress.unbroken)
    # By (example, kind of move), whether an error counts.
    telling = np.stack([~progress.unbroken, np.ones_like(progress.unbroken)], axis=1)
    errors = np.where(telling, progress.gradient_errors, 0)
    wrong = _exceed(errors, FAILING_ERRORS)
    return wrong & (_is_common(wrong, progress) or (errors > GROSS_ERROR).any())


def black_box_wins(progress: Progress) -> np.ndarray:
    """Returns, by example, whether Square got nearer to breaking it than gradients did. All false if that is rare."""
    if PROBE not in progress.stages:
        return np.zeros_like(progress.unbroken)
    by_search = progress.stages[PROBE].best_margin[0]
    closer = by_search > 0.99 * _margin_before_check(progress)  # both margins are negative while an example is unbroken
    return closer & (closer.sum() > MOST_BLACK_BOX_WINS * (~np.isnan(by_search)).sum())


def partly_blind(progress: Progress) -> np.ndarray:
    """Returns, by example, whether pixels that have no gradient at the image have one when it is brighter or darker."""
    return progress.hidden_share > MOST_HIDDEN


def woken(progress: Progress) -> np.ndarray:
    """Returns, by example, whether the attack on dead zones broke it, or came clearly nearer than the others did."""
    if WAKE not in progress.stages:
        return np.zeros_like(progress.unbroken)
    record = progress.stages[WAKE]
    nearer = np.fmax.reduce(record.best_margin) > (1 - LEAST_WAKING_GAIN) * _margin_before_check(progress)
    return nearer | record.broken


def in_dead_zone(progress: Progress) -> np.ndarray:
    """Returns, by example, whether a dead zone so clearly held the ordinary attacks back that the user must be told."""
    hidden = np.where(woken(progress), progress.hidden_share, 0)
    much = hidden > MUCH_HIDDEN
    return much & (much.any() and (_is_common(much, progress) or (hidden > GROSSLY_HIDDEN).any()))


def distrusted(progress: Progress) -> np.ndarray:
    """Returns the masked and the woken examples, or all if the probe beat the gradients where they passed the check."""
    beaten = black_box_wins(progress).any() | progress.stages[PROBE].broken.any()
    return masked_examples(progress) | woken(progress) | beaten


def came_nearer(progress: Progress, stage: str) -> np.ndarray:
    """Returns, by example, whether that stage found a clearly nearer point than all the stages before it."""
    return progress.stages[stage].distance.min(0) < CLEARLY_NEARER * progress.distances(before=stage)


def _margin_before_check(progress: Progress) -> np.ndarray:
    """Returns, by example, the highest margin that the ordinary gradient attacks reached."""
    names = list(progress.stages)
    return np.fmax.reduce(
        np.concatenate(
            [progress.stages[n].best_margin for n in names[: names.index(CHECK if CHECK in names else PROBE)]]
        )
    )


def _exceed(errors: np.ndarray, limits: np.ndarray | float) -> np.ndarray:
    """Returns, by example, whether either of its two errors is over its limit."""
    return np.asarray((errors > limits).any(axis=1))


def _checked(progress: Progress) -> np.ndarray:
    """Returns, by example, whether it was still unbroken when the check began."""
    return progress.stages[CHECK].targets[0] != SKIP


def _is_common(failed: np.ndarray, progress: Progress) -> bool:
    """Returns whether too many of the checked examples failed for it to be chance."""
    return bool(failed.sum() > max(COMMON * _checked(progress).sum(), 1))
