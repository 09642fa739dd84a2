"""Defines the fields of results.json, and the outcome of `transfer`. docs/runs.md describes them for users."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from arobust.runs.columns import ColumnInfo, is_upper_bound
from arobust.runs.provenance import Provenance
from arobust.runs.records import Record

_CLEARLY_FEWER = 0.01  # as a share of the test images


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
    # The median distance of the correctly classified images, if it is finite. Each image's is in distances.npz.
    median: float | None = None

    @property
    def has_distances(self) -> bool:
        """Whether it follows from each image's distance. Earlier releases attacked at each radius instead."""
        return self.suite == "distance"


class CorruptionScores(Record, frozen=True):
    """Accuracy on the common corruptions."""

    source: str  # whether the images were the official files or were regenerated
    edition: int  # the image size, 32 or 224, whose severity levels were used
    accuracy: dict[str, list[float]]  # for each corruption, the accuracy at the five severities
    mean_accuracy: float
    mean_error: float
    normalized_mce: float | None = None  # on ImageNet, the mean of each corruption's error over AlexNet's


class Results(Provenance, frozen=True, kw_only=True):
    """results.json: the figures of one evaluation. It also has the fields of its `Provenance`."""

    evaluation: str  # the name of its folder under evaluations/
    model: str
    dataset: str
    method: str  # how the weights were trained, or NO_TRAINING
    step: int  # the training step whose weights were evaluated
    parameters: int  # how many numbers the model's weights hold
    data_notes: list[str]  # the ways in which the data, or its preprocessing, is not the usual one
    # For "clean", each column and, if there is any, "worst_case", the share of images that were classified correctly.
    accuracy: dict[str, float]
    intervals: dict[str, tuple[float, float]]  # the 95% interval of each accuracy
    warnings: list[str]  # reasons to doubt the figures
    stored: dict[str, StoredImages]  # the adversarial images of each column
    forward_passes: int  # how many images were put through the model, padding included
    backward_passes: int  # for how many of those the gradient was taken
    versions: dict[str, str]
    devices: str
    columns: dict[str, ColumnInfo]  # what each column means
    curves: dict[str, RadiusCurve] | None = None  # under `eval.curves` or the suite "distance", that of each norm
    corruptions: CorruptionScores | None = None  # if asked for, the scores on the common corruptions
    test_examples: int | None = None  # the size of the whole test set, of which `examples` were evaluated
    is_public: bool = False  # whether the test images are those of a published data set, which reports may show
    by_class: dict[str, list[float | None]] | None = None  # each accuracy, for each class that has test images
    worst_class: int | None = None  # the class with the lowest worst case or, without an attack, clean accuracy
    invalid: str = ""  # for figures that an earlier release gave where this one refuses, why they are not shown

    def __post_init__(self) -> None:
        attacked = [name for name in self.accuracy if name not in ("clean", "worst_case")]
        agrees = list(self.columns) == attacked and self.intervals.keys() == self.accuracy.keys()
        if not agrees or any(info.norm not in self.eps for info in self.columns.values()):
            raise ValueError("its columns, radii, accuracies and intervals do not match")

    @property
    def is_upper_bound(self) -> bool:
        """Whether some norm had only weak attacks, so that the true worst case may be much lower."""
        return is_upper_bound("worst_case", self.columns)

    def radius(self, column: str) -> float | None:
        """Returns the radius at which a column was attacked, or None for "clean" and "worst_case"."""
        return self.eps[self.columns[column].norm] if column in self.columns else None

    @property
    def all_warnings(self) -> list[str]:
        """The warnings of the main figures, and then those of the curves."""
        of_curves = (text for curve in (self.curves or {}).values() for text in curve.warnings)
        return list(dict.fromkeys([*self.warnings, *of_curves]))


def strongest(among: Iterable[Results], like: Results) -> Results:
    """Returns the evaluation that leads for the weights, images and radii of `like`: the one that leaves fewest images.

    Weak attacks lead over strong ones only if they leave clearly fewer, as an adaptive one may.
    """

    def order(each: Results) -> tuple[float, int]:
        handicap = each.is_upper_bound * max(_CLEARLY_FEWER, 1.5 / each.examples)
        return each.accuracy.get("worst_case", 0) + handicap, -each.forward_passes

    alike = (each for each in among if each.eps == like.eps and each.is_of_same_subject(like) and not each.invalid)
    return min([like, *alike], key=order)


class Transfer(NamedTuple):
    """Holds the verdicts of `transfer`."""

    names: list[str]  # the runs, in the order of each axis
    eps: float  # the Linf radius
    clean: np.ndarray  # by (network, example), whether the clean image is classified correctly
    # By (source, target, example), whether the target is right on the image that was made for the source.
    correct: np.ndarray
    gradient_faults: list[int]  # by source, for how many images its gradient was zero or not finite
    notes: Sequence[str] = ()  # what the runs say of their data and weights
    test_examples: int | None = None  # the size of the whole test set
