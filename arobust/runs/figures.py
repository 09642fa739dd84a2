"""Derives figures from per-example verdicts and distances, for results, reports and `verify` alike."""

from collections.abc import Mapping, Sequence

import numpy as np

from arobust.attacks.threats import format_radius, norm_title

CURVE_MULTIPLES = (0.0, 0.25, 0.5, 0.75, 1.0, 1.5, 2.0)  # of the radius: where results.json samples a curve


def by_class(correct: np.ndarray, labels: np.ndarray, classes: int) -> np.ndarray:
    """Returns each class's accuracy, or NaN for one without test images."""
    counts = np.bincount(labels, minlength=classes)
    return np.bincount(labels, correct, classes) / np.where(counts, counts, np.nan)


def surviving(distances: np.ndarray, radii: np.ndarray | list[float]) -> np.ndarray:
    """Returns, by (radius, example), whether the example survives. One that is wrong when clean has the distance 0."""
    return distances > np.asarray(radii)[:, None]


def median_distance(distances: np.ndarray) -> float | None:
    """Returns the median over the correctly classified images, or None if there are none, or it is infinite."""
    median = np.median(distances[distances > 0]) if distances.any() else np.inf
    return float(median) if np.isfinite(median) else None


def format_distance(norm: str, distance: float | None) -> str:
    return "none found" if distance is None else format_radius(norm, float(f"{distance:.3g}"))


def describe_medians(medians: Mapping[str, float | None]) -> list[str]:
    """Returns a sentence with each norm's median distance, or nothing if there are no norms."""
    parts = [f"{norm_title(norm)} {format_distance(norm, median)}" for norm, median in medians.items()]
    return [f"Median distance from a correct image to an adversarial one: {', '.join(parts)}."] * bool(parts)


def describe_worst_class(robust: np.ndarray, labels: np.ndarray, names: Sequence[str] = ()) -> str:
    worst = int(np.nanargmin(by_class(robust, labels, 0)))
    kept, name = robust[labels == worst], names[worst] if names else worst
    images = f"{len(kept):,} image{'s' * (len(kept) > 1)}"
    return f"The worst class is {name}, which keeps {kept.sum():,} of its {images} ({kept.mean():.1%})."
