"""Draws accuracy against radius, for one evaluation or for all the rows of a table."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from arobust.attacks.threats import L0, norm_title
from arobust.report import statistics
from arobust.report.plots.style import GRAY, as_percent
from arobust.report.stored_run import StoredEvaluation
from arobust.runs import figures

_POINTS = 100
_SHARE_SHOWN = 0.95  # of the most robust row's distances

Line = tuple[Sequence[StoredEvaluation], dict[str, Any]]  # the seeds that are averaged, and the line's style


def norms_of(lines: Sequence[Line]) -> list[str]:
    return list(dict.fromkeys(norm for seeds, _ in lines for each in seeds for norm in each.results.curves or ()))


def draw(figure: Figure, lines: Sequence[Line]) -> None:
    """Adds a panel for each norm, with each line's 95% band, and a mark at the table's radius."""
    norms = norms_of(lines)
    for axes, norm in zip(figure.subplots(1, len(norms), sharey=True, squeeze=False)[0], norms, strict=True):
        every = [each for seeds, _ in lines for each in seeds]
        eps, distances = every[0].results.eps[norm], [each.verdicts.distances.get(norm, np.zeros(0)) for each in every]
        found = [each[(each > 0) & np.isfinite(each)] for each in distances]
        end = max([2 * eps or 1e-9, *(np.quantile(each, _SHARE_SHOWN) for each in found if len(each))])
        radii = np.linspace(0, end, _POINTS)
        radii = np.unique(radii.round()) if norm == L0.name else np.union1d(radii, [eps])
        for seeds, style in lines:
            at, accuracy = _curve(seeds, norm, radii)
            axes.plot(at, accuracy, **style)
            band = statistics.wilson(accuracy, seeds[0].results.examples)
            axes.fill_between(at, *band, color=style["color"], alpha=0.25 / len(lines) ** 0.5, linewidth=0)
        axes.axvline(eps, color=GRAY, linewidth=0.8)
        axes.set(title=norm_title(norm), xlabel="values changed" if norm == L0.name else "radius", xmargin=0)
        axes.locator_params("x", nbins=5)
        as_percent(axes)
    axes.set_ylim(bottom=0)


def _curve(seeds: Sequence[StoredEvaluation], norm: str, radii: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the radii and the mean accuracies: at `radii` if every seed has distances, and else as stored."""
    if all(norm in each.verdicts.distances for each in seeds):
        return radii, np.mean([figures.surviving(each.verdicts.distances[norm], radii) for each in seeds], axis=(0, 2))
    stored = [each.results.curves[norm] for each in seeds if each.results.curves]
    count = min(len(each.eps) for each in stored)
    return np.array(stored[0].eps[:count]), np.mean([each.accuracy[:count] for each in stored], axis=0)
