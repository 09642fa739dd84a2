"""Defines the fields of results.json, and the outcome of `transfer`. docs/runs.md describes them for users."""

from typing import NamedTuple

import msgspec
import numpy as np

from arobust.runs.columns import ColumnInfo
from arobust.runs.provenance import Provenance
from arobust.runs.records import Record


class StoredImages(Record, frozen=True):
    """How many of a column's adversarial images are in its file, and how many `eval.store_megabytes` kept out."""

    images: int
    sha256: str
    omitted: int


class RadiusCurve(Record, frozen=True):
    """The accuracy at each of several radii in one norm, and the suite that measured it."""

    eps: list[float]
    accuracy: list[float]
    suite: str
    suite_revision: int
    warnings: list[str] = msgspec.field(default_factory=list)


class CorruptionScores(Record, frozen=True):
    """Accuracy on the common corruptions.

    Attributes:
        source: Whether the images were the official files or were regenerated.
        edition: The image size, 32 or 224, whose severity levels were used.
        accuracy: For each corruption, the accuracy at the five severities.
        normalized_mce: On ImageNet, the mean of each corruption's error over AlexNet's.
    """

    source: str
    edition: int
    accuracy: dict[str, list[float]]
    mean_accuracy: float
    mean_error: float
    normalized_mce: float | None = None


class Results(Provenance, frozen=True):
    """results.json: the figures of one evaluation. It also has the fields of its `Provenance`.

    Attributes:
        evaluation: The name of its folder under evaluations/.
        method: How the weights were trained, or NO_TRAINING.
        step: The training step whose weights were evaluated.
        parameters: How many numbers the model's weights hold.
        data_notes: The ways in which the data, or its preprocessing, is not the usual one.
        accuracy: For "clean", each column and "worst_case", the share of images that were classified correctly.
        intervals: The 95% interval of each accuracy.
        warnings: Reasons to doubt the figures.
        stored: The adversarial images of each column.
        forward_passes: How many images were put through the model, padding included.
        backward_passes: For how many of those the gradient was taken.
        columns: What each column means.
        curves: If asked for, the curve of each norm.
        corruptions: If asked for, the scores on the common corruptions.
    """

    evaluation: str
    model: str
    dataset: str
    method: str
    step: int
    parameters: int
    data_notes: list[str]
    accuracy: dict[str, float]
    intervals: dict[str, tuple[float, float]]
    warnings: list[str]
    stored: dict[str, StoredImages]
    forward_passes: int
    backward_passes: int
    versions: dict[str, str]
    devices: str
    columns: dict[str, ColumnInfo]
    curves: dict[str, RadiusCurve] | None = None
    corruptions: CorruptionScores | None = None

    def __post_init__(self) -> None:
        attacked = [name for name in self.accuracy if name not in ("clean", "worst_case")]
        agrees = list(self.columns) == attacked and self.intervals.keys() == self.accuracy.keys()
        if not agrees or any(info.norm not in self.eps for info in self.columns.values()):
            raise ValueError("its columns, radii, accuracies and intervals do not match")

    def radius(self, column: str) -> float | None:
        """Returns the radius at which a column was attacked, or None for "clean" and "worst_case"."""
        return self.eps[self.columns[column].norm] if column in self.columns else None

    @property
    def all_warnings(self) -> list[str]:
        """The warnings of the main figures, and then those of the curves."""
        return [*self.warnings, *(text for curve in (self.curves or {}).values() for text in curve.warnings)]


class Transfer(NamedTuple):
    """Holds the verdicts of `transfer`.

    Attributes:
        names: The runs, in the order of each axis.
        eps: The Linf radius.
        clean: By (network, example), whether the clean image is classified correctly.
        correct: By (source, target, example), whether the target is right on the image that was made for the source.
        gradient_faults: By source, for how many images its gradient was zero or not finite.
    """

    names: list[str]
    eps: float
    clean: np.ndarray
    correct: np.ndarray
    gradient_faults: list[int]
