"""Holds what an evaluation found: a verdict per example and column, from which every figure derives."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from scipy import stats

from arobust.evaluation.engine.image_store import ImageStore


class AdversarialImages(Mapping[str, np.ndarray]):
    """Maps a column's name to the test images with its adversarial ones put in. It builds each array on demand."""

    def __init__(self, originals: Any, stores: dict[str, ImageStore]) -> None:
        self._originals, self.stores = originals, stores

    def __getitem__(self, column: str) -> np.ndarray:
        store = self.stores[column]
        images = np.array(self._originals[:], np.float32)
        images[store.examples] = store.read()
        return images

    def __contains__(self, column: object) -> bool:
        return column in self.stores

    def __iter__(self) -> Iterator[str]:
        return iter(self.stores)

    def __len__(self) -> int:
        return len(self.stores)


@dataclasses.dataclass(frozen=True, eq=False)
class Evaluation:
    """Holds the verdicts of `evaluate`, and derives the accuracies from them.

    A column is one attack in one norm, such as "autoattack_linf". A `pgd_<norm>` or `dense_pgd_l1` column comes from
    PGD alone, so its accuracy is only an upper bound on the robust accuracy.

    Attributes:
        correct: For "clean" and each attack column, a bool per example. One that is wrong when clean is false in all.
        adversarial: For each attack column, the adversarial image where one was found, and else the original.
        warnings: Reasons to doubt the figures, each with what to do next.
        forward_passes: Images put through the model, padding included.
        backward_passes: Those of them whose input gradient was taken.

    >>> import arobust
    >>> def model(images):
    ...     return (images.mean(axis=(1, 2, 3))[:, None] - 0.5) * np.array([1, -1])
    >>> images = np.stack([np.full((8, 8, 3), level) for level in (0.52, 0.9)])
    >>> found = arobust.evaluate(model, images, np.array([0, 0]), eps={"linf": 8 / 255}, suite="pgd")
    >>> found.robust
    array([False,  True])
    >>> [round(bound, 2) for bound in found.intervals["worst_case"]]
    [0.09, 0.91]
    >>> model(found.adversarial["pgd_linf"]).argmax(-1)
    array([1, 0])
    """

    correct: dict[str, np.ndarray] = dataclasses.field(repr=False)
    adversarial: AdversarialImages = dataclasses.field(repr=False)
    warnings: list[str]
    forward_passes: int
    backward_passes: int

    @property
    def robust(self) -> np.ndarray:
        """Says for each example whether it is correct when clean and survives every attack column."""
        return np.logical_and.reduce(list(self.correct.values()))

    @property
    def accuracy(self) -> dict[str, float]:
        """Gives the share of all examples that are correct, for "clean", each attack column and "worst_case"."""
        return {name: float(correct.mean()) for name, correct in self._with_worst_case().items()}

    @property
    def intervals(self) -> dict[str, tuple[float, float]]:
        """Gives each accuracy's 95% Wilson interval. It covers the choice of test images, not of the seed."""
        tests = {name: stats.binomtest(int(ok.sum()), len(ok)) for name, ok in self._with_worst_case().items()}
        bounds = {name: test.proportion_ci(0.95, method="wilson") for name, test in tests.items()}
        return {name: (float(low), float(high)) for name, (low, high) in bounds.items()}

    def _with_worst_case(self) -> dict[str, np.ndarray]:
        return {**self.correct, "worst_case": self.robust}

    def __repr__(self) -> str:
        return f"Evaluation(accuracy={self.accuracy}, warnings={self.warnings})"
