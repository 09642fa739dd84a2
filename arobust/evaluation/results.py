"""Holds what an evaluation found: a verdict per example and column, from which every figure derives.

The fields of results.json are in `runs/results.py`.
"""

import dataclasses
import html
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from arobust.adapters.inputs import as_pixels
from arobust.attacks.threats import format_radius
from arobust.errors import UserError
from arobust.evaluation.engine.image_store import ImageStore
from arobust.runs import columns, figures


class StoredColumn(NamedTuple):
    """Holds a finished column's adversarial images, the test image that each was made from, and how many it lacks."""

    images: np.ndarray
    examples: np.ndarray
    omitted: int

    def read(self) -> np.ndarray:
        if self.omitted:
            raise UserError(
                f"This evaluation was finished earlier, and eval.store_megabytes kept {self.omitted} of its "
                "adversarial images from being stored.\nTo get them all, evaluate without a workdir, or in another one."
            )
        return self.images


class AdversarialImages(Mapping[str, np.ndarray]):
    """Maps a name to the test images with its adversarial ones put in. It builds each array on demand.

    The examples that `spared` marks under that name keep their originals.
    """

    def __init__(
        self,
        originals: Any,
        stores: Mapping[str, ImageStore | StoredColumn],
        as_given: Callable[[np.ndarray], Any],
        spared: Mapping[str, np.ndarray] = {},
    ) -> None:
        self._originals, self.stores, self._as_given, self._spared = originals, stores, as_given, spared

    def renamed(self, names: Mapping[str, str]) -> "AdversarialImages":
        """Returns all the stored images of the columns that are the values of `names`, under its keys."""
        return AdversarialImages(self._originals, {new: self.stores[old] for new, old in names.items()}, self._as_given)

    def __getitem__(self, column: str) -> np.ndarray:
        store = self.stores[column]
        images = as_pixels(self._originals[:])
        examples = np.asarray(store.examples, int)
        is_shown = ~self._spared[column][examples] if column in self._spared else slice(None)
        images[examples[is_shown]] = store.read()[is_shown]
        return self._as_given(images)

    def __contains__(self, column: object) -> bool:
        return column in self.stores

    def __iter__(self) -> Iterator[str]:
        return iter(self.stores)

    def __len__(self) -> int:
        return len(self.stores)


@dataclasses.dataclass(frozen=True, eq=False)
class Evaluation:
    """Holds the verdicts of `evaluate`, and derives the accuracies from them. It prints as a table.

    A column is one attack under one threat, such as "autoattack_linf". A `pgd_<norm>` or `dense_pgd_l1` column comes
    from PGD alone, so its accuracy is only an upper bound on the robust accuracy.

    Attributes:
        correct: For "clean" and each attack column, a bool per example. One that is wrong when clean is false in all.
        adversarial: For each attack column, the adversarial image where one was found, and else the original.
        warnings: Reasons to doubt the figures, each with what to do next.
        forward_passes: Images put through the model, padding included.
        backward_passes: Those of them whose input gradient was taken.
        distances: Under the suite "distance", for each norm, how far each image is from its nearest adversarial one: 0
            if it is wrong when clean, and infinity if none was found. The accuracy at any radius is the share above it.

    >>> import arobust
    >>> def model(images):
    ...     return (images.mean(axis=(1, 2, 3))[:, None] - 0.5) * np.array([1, -1])
    >>> images = np.stack([np.full((8, 8, 3), level) for level in (0.52, 0.9)])
    >>> found = arobust.evaluate(model, images, np.array([0, 0]), eps={"linf": 8 / 255}, suite="pgd")
    >>> found  # doctest: +ELLIPSIS
    2 images    radius       accuracy   95% interval
    clean                      100.0%  34.2 to 100.0
    pgd_linf     8/255  at most 50.0%    9.5 to 90.5
    worst_case          at most 50.0%    9.5 to 90.5
    No strong attack was run in Linf, so the accuracy there and the worst case are upper bounds: ...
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
    distances: dict[str, np.ndarray] = dataclasses.field(default_factory=dict, repr=False)
    _labels: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, int))
    _classes: int = 0
    _columns: dict[str, columns.ColumnInfo] = dataclasses.field(default_factory=dict)
    _eps: dict[str, float] = dataclasses.field(default_factory=dict)

    @property
    def robust(self) -> np.ndarray:
        """Says for each example whether it is correct when clean and survives every attack column."""
        return np.logical_and.reduce(list(self.correct.values()))

    @property
    def accuracy(self) -> dict[str, float]:
        """Gives the share of all examples that are correct, for "clean", each column and any "worst_case"."""
        return {name: float(correct.mean()) for name, correct in self._with_worst_case().items()}

    @property
    def intervals(self) -> dict[str, tuple[float, float]]:
        """Gives each accuracy's 95% Wilson interval. It covers the choice of test images, not of the seed."""
        from scipy import stats  # It takes a second to import.

        tests = {name: stats.binomtest(int(ok.sum()), len(ok)) for name, ok in self._with_worst_case().items()}
        bounds = {name: test.proportion_ci(0.95, method="wilson") for name, test in tests.items()}
        return {name: (float(low), float(high)) for name, (low, high) in bounds.items()}

    @property
    def nearest(self) -> AdversarialImages:
        """Gives for each norm in `distances` the images at those distances, or the original where there is none."""
        return self.adversarial.renamed({info.norm: name for name, info in self._columns.items() if info.is_nearest})

    @property
    def by_class(self) -> dict[str, np.ndarray]:
        """Gives each of `accuracy` for each class, as an array. A class without images has NaN."""
        return {name: figures.by_class(ok, self._labels, self._classes) for name, ok in self._with_worst_case().items()}

    @property
    def worst_class(self) -> int:
        """Gives the class with the lowest worst case or, without an attack, clean accuracy."""
        return int(np.nanargmin(figures.by_class(self.robust, self._labels, self._classes)))

    def _with_worst_case(self) -> dict[str, np.ndarray]:
        return self.correct | ({"worst_case": self.robust} if len(self.correct) > 1 else {})

    def __repr__(self) -> str:
        rows = self._table()
        widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
        lines = ["  ".join([name.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]) for name, *rest in rows]
        return "\n".join([*lines, *self._notes()])

    def _repr_html_(self) -> str:
        """Returns the table for a notebook to show."""
        rows = [
            "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row)
            for tag, row in zip(itertools.chain(["th"], itertools.repeat("td")), self._table(), strict=False)
        ]
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self._notes())
        return "<table>" + "".join(f"<tr>{row}</tr>" for row in rows) + f"</table>{notes}"

    def _table(self) -> list[list[str]]:
        rows, intervals = [[f"{len(self.robust):,} images", "radius", "accuracy", "95% interval"]], self.intervals
        for name, accuracy in self.accuracy.items():
            radius = format_radius(info.norm, self._eps[info.norm]) if (info := self._columns.get(name)) else ""
            bound = columns.AT_MOST * columns.is_upper_bound(name, self._columns)
            rows.append(
                [name, radius, f"{bound}{accuracy:.1%}", "{:.1f} to {:.1f}".format(*np.multiply(100, intervals[name]))]
            )
        return rows

    def _notes(self) -> list[str]:
        notes = columns.notes(self._columns)
        notes += figures.describe_medians(
            {norm: figures.median_distance(each) for norm, each in self.distances.items()}
        )
        if len(set(self._labels)) > 1:
            notes.append(figures.describe_worst_class(self.robust, self._labels))
        return notes + [f"Warning: {warning}" for warning in self.warnings]
