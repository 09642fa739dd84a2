"""Figures, as SVG data that a page can embed."""

import base64
import io
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from arobust.report.tables import NORMS

_STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.titlelocation": "left",
    "grid.color": "#e6e8ec",
    "font.size": 9,
    "legend.frameon": False,
    "svg.hashsalt": "arobust",  # the same results give the same bytes
}
BLUE, ORANGE, GRAY = "#2563b0", "#d9730d", "#98a0ab"


def training_curves(records: list[dict[str, Any]]) -> str:
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(9.5, 3), layout="constrained")
        loss, accuracy, rate = figure.subplots(1, 3, width_ratios=(3, 4, 3))
        _draw(loss, records, "loss", color=BLUE)
        _draw(rate, records, "learning_rate", color=BLUE)
        _draw(accuracy, records, "accuracy", color=GRAY, label="training batches", linewidth=1)
        for split, color in (("train", BLUE), ("test", ORANGE)):
            for kind, line in (("clean", ":"), ("robust", "-")):
                style = {"color": color, "linestyle": line, "marker": "o", "markersize": 3}
                _draw(accuracy, records, f"{split}_{kind}_accuracy", label=f"{split}, {kind}", **style)
        accuracy.set_ylim(0, 1.02)
        accuracy.yaxis.set_major_formatter(PercentFormatter(1))
        accuracy.legend(fontsize=8)
        for axes, title in ((loss, "Loss"), (accuracy, "Accuracy"), (rate, "Learning rate")):
            axes.set(title=title, xlabel="epoch")
        return _embed(figure)


def radius_curves(curves: dict[str, Any]) -> str:
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(3.2 * len(curves), 2.8), layout="constrained")
        row = figure.subplots(1, len(curves), sharey=True, squeeze=False)[0]
        for axes, (norm, curve) in zip(row, curves.items(), strict=True):
            axes.plot(curve["eps"], curve["accuracy"], color=BLUE, marker="o", markersize=3, clip_on=False)
            axes.set(title=NORMS[norm], xlabel="radius", xlim=(0, None), ylim=(0, 1.02))
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        return _embed(figure)


def _draw(axes: Axes, records: list[dict[str, Any]], name: str, **style: Any) -> None:
    points = [(record["epoch"], record[name]) for record in records if name in record]
    if points:
        axes.plot(*zip(*points, strict=True), **{"marker": "o" if len(points) == 1 else None, **style})


def _embed(figure: Figure) -> str:
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
