"""What an evaluation found: a verdict per example and column, from which every figure derives."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from scipy import stats

from arobust.evaluation.engine.image_store import ImageStore


class AdversarialImages(Mapping[str, np.ndarray]):
    """Builds a column's full array only when it is asked for."""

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
    """The result of `evaluate`.

    Attributes:
        correct: For "clean" and each attack column, a bool per example. One that is wrong when clean is false in all.
        adversarial: For each attack column, the adversarial image where one was found, and else the original.
        warnings: Reasons to doubt the figures, each with what to do next.
        forward_passes: Images put through the model, padding included.
        backward_passes: Those of them whose input gradient was taken.
    """

    correct: dict[str, np.ndarray] = dataclasses.field(repr=False)
    adversarial: AdversarialImages = dataclasses.field(repr=False)
    warnings: list[str]
    forward_passes: int
    backward_passes: int

    @property
    def robust(self) -> np.ndarray:
        """The examples that survive every column."""
        return np.logical_and.reduce(list(self.correct.values()))

    @property
    def accuracy(self) -> dict[str, float]:
        """For each column and "worst_case", a share of all examples."""
        return {name: float(correct.mean()) for name, correct in self._with_worst_case().items()}

    @property
    def intervals(self) -> dict[str, tuple[float, float]]:
        """The 95% Wilson interval of each accuracy. It covers the choice of test images, not of the seed."""
        tests = {name: stats.binomtest(int(ok.sum()), len(ok)) for name, ok in self._with_worst_case().items()}
        bounds = {name: test.proportion_ci(0.95, method="wilson") for name, test in tests.items()}
        return {name: (float(low), float(high)) for name, (low, high) in bounds.items()}

    def _with_worst_case(self) -> dict[str, np.ndarray]:
        return {**self.correct, "worst_case": self.robust}

    def __repr__(self) -> str:
        return f"Evaluation(accuracy={self.accuracy}, warnings={self.warnings})"
