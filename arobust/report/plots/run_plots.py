"""Draws the figures of a single run's page."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy import ndimage

from arobust.report.captions import KINDS
from arobust.report.plots import curves
from arobust.report.plots.style import (
    BLUE,
    GRAY,
    GREEN,
    ORANGE,
    PURPLE,
    WIDTH,
    as_percent,
    embedded,
    panels_of,
    shorten,
)
from arobust.report.stored_run import StoredEvaluation
from arobust.runs import log_terms
from arobust.runs.analysis import Histogram

KIND_COLORS = dict(zip(KINDS, (ORANGE, PURPLE, BLUE, GREEN), strict=True))


@embedded
def training_curves(records: list[dict[str, Any]]) -> Figure:
    figure, terms = Figure(figsize=(WIDTH, 3)), log_terms.of_objective(records)
    loss, accuracy, rate, *others = panels_of(figure, 3 + len(terms), 4)
    for axes, name in zip(others, terms, strict=True):
        _draw(axes, records, name, color=BLUE)
        axes.set(title=shorten(name), xlabel="epoch")
    _draw(loss, records, "loss", color=BLUE)
    _draw(rate, records, "learning_rate", color=BLUE)
    _draw(accuracy, records, "accuracy", color=GRAY, label="training batches", linewidth=1)
    for split, color in (("train", BLUE), ("validation", GREEN), ("test", ORANGE)):
        for kind, line in (("clean", ":"), ("robust", "-")):
            style = {"color": color, "linestyle": line, "marker": "o"}
            _draw(accuracy, records, f"{split}_{kind}_accuracy", label=f"{split}, {kind}", **style)
    accuracy.set_ylim(0, 1.02)
    as_percent(accuracy)
    accuracy.legend(fontsize=8)
    for axes, title in ((loss, "Loss"), (accuracy, "Accuracy"), (rate, "Learning rate")):
        axes.set(title=title, xlabel="epoch")
    return figure


@embedded
def radius_curves(evaluation: StoredEvaluation) -> Figure | None:
    if not evaluation.results.curves:
        return None
    figure = Figure(figsize=(min(3.2 * len(evaluation.results.curves), WIDTH), 2.8))
    curves.draw(figure, [([evaluation], {"color": BLUE})])
    return figure


@embedded
def weight_distribution(histogram: Histogram) -> Figure:
    figure = Figure(figsize=(6, 2.6))
    draw_histogram(axes := figure.subplots(), histogram)
    axes.set(xlabel="weight", ylabel="density")
    axes.legend()
    return figure


def draw_histogram(axes: Axes, histogram: Histogram) -> None:
    """Draws the density of each kind of weight, each with area 1, so that a kind with few weights is still seen."""
    for kind, counts in histogram.counts.items():
        edges = np.linspace(-histogram.limit, histogram.limit, len(counts) + 1)
        # A few hundred weights would show only the noise of counting them.
        smooth = ndimage.gaussian_filter1d(np.array(counts, float), min(100 / max(sum(counts), 1) ** 0.5, 4))
        density, color = smooth / max(sum(counts), 1) / (edges[1] - edges[0]), KIND_COLORS[kind]
        axes.plot(centres := (edges[1:] + edges[:-1]) / 2, density, color=color, linewidth=1.1, label=KINDS[kind])
        axes.fill_between(centres, density, color=color, alpha=0.12, linewidth=0)
    axes.set_ylim(bottom=0)
    axes.locator_params("x", nbins=5)


def _draw(axes: Axes, records: list[dict[str, Any]], name: str, **style: Any) -> None:
    points = [(record["epoch"], record[name]) for record in records if name in record]
    if points:
        axes.plot(*zip(*points, strict=True), **{"marker": "o" if len(points) == 1 else None, **style})
