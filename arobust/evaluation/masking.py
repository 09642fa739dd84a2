"""Finds the images whose gradient cannot be trusted (gradient masking), from a column's progress.

It reads two stages of the `fast` suite. `CHECK` measures each image's gradient (see `attacks/gradient_check.py`).
`PROBE` runs a short random search on a sample of the images that passed, in case the check itself was fooled. Both
give an image a single trial, which nothing cuts short, so no answer depends on the batch size or on resuming.
"""

import numpy as np

from arobust.evaluation.engine.progress import SKIP, Progress

CHECK = "gradient check"
PROBE = "square probe"

# An image fails the check if its gradient leaves more than these shares of the loss's change unexplained, on random
# moves or on moves up the gradient. Networks without masking stay below both; docs/evaluation.md has the figures.
FAILING_ERRORS = np.array([0.5, 0.4])
# Once failures are too common to be chance, the model has a flaw, and a much smaller error may be a sign of it.
COMMON = 0.02
DOUBTFUL_ERROR = 0.1
# An error this large is no chance even on a single image: the gradient explains next to nothing.
GROSS_ERROR = 0.9
# The probe has beaten the gradients if it came closer than they did on more than this share of its images.
MOST_BLACK_BOX_WINS = 0.1


def masked_examples(progress: Progress) -> np.ndarray:
    """Returns, by example, whether its gradient is in doubt: zero, not finite, or not borne out by the check."""
    errors = progress.gradient_errors
    failed = _exceed(errors, FAILING_ERRORS)
    if _is_common(failed, progress):
        failed = _exceed(errors, DOUBTFUL_ERROR)
    flat = np.isnan(errors).all(axis=1)
    return _checked(progress) & (
        failed | flat | progress.diagnostics["zero_gradient"] | progress.diagnostics["nonfinite_gradient"]
    )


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
    names = list(progress.stages)
    by_gradient = np.fmax.reduce(np.concatenate([progress.stages[n].best_margin for n in names[: names.index(CHECK)]]))
    by_search = progress.stages[PROBE].best_margin[0]
    closer = by_search > 0.99 * by_gradient  # both margins are negative while an example is unbroken
    return closer & (closer.sum() > MOST_BLACK_BOX_WINS * (~np.isnan(by_search)).sum())


def distrusted(progress: Progress) -> np.ndarray:
    """Returns the masked_examples, or every example if the probe beat the gradients on images that passed the check."""
    return masked_examples(progress) | black_box_wins(progress).any() | progress.stages[PROBE].broken.any()


def _exceed(errors: np.ndarray, limits: np.ndarray | float) -> np.ndarray:
    """Returns, by example, whether either of its two errors is over its limit."""
    return np.asarray((errors > limits).any(axis=1))


def _checked(progress: Progress) -> np.ndarray:
    """Returns, by example, whether it was still unbroken when the check began."""
    return progress.stages[CHECK].targets[0] != SKIP


def _is_common(failed: np.ndarray, progress: Progress) -> bool:
    """Returns whether too many of the checked examples failed for it to be chance."""
    return bool(failed.sum() > max(COMMON * _checked(progress).sum(), 1))
