"""Draws the figures that are tables of coloured cells."""

from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from arobust.report import statistics
from arobust.report.comparison import Comparison
from arobust.report.plots.style import GRAY, WIDTH, embedded, shorten
from arobust.runs.results import Transfer


@embedded
def significance(comparison: Comparison) -> Figure | None:
    """Draws each row's lead over each other row, coloured where the difference is significant."""
    rows = comparison.rows
    if len(rows) < 2:
        return None
    scores = np.array([row.worst_case for row in rows])
    leads, differs = 100 * (scores[:, None] - scores), comparison.p_values < statistics.LEVEL
    side = min(0.45 * len(rows), 9)
    figure = Figure(figsize=(3 + 1.3 * side, 0.6 + 0.8 * side))
    axes = figure.subplots()
    colors = matplotlib.colors.ListedColormap(["#f6d9b8", "#f1f3f6", "#bcd3f0"])
    outcomes = np.ma.masked_where(np.eye(len(rows), dtype=bool), np.sign(leads) * differs)
    axes.pcolormesh(outcomes, cmap=colors, vmin=-1, vmax=1, edgecolors="white", linewidth=1)
    for (i, j), lead in np.ndenumerate(leads) if len(rows) <= 20 else ():
        text = "" if i == j else f"{lead:+.1f}"
        axes.text(j + 0.5, i + 0.5, text, ha="center", va="center", size=8, color="#1d2430" if differs[i, j] else GRAY)
    _number_the_rows(axes, [row.label for row in rows])
    return figure


@embedded
def corruptions(comparison: Comparison, source: str) -> Figure:
    rows = [row for row in comparison.rows if row.corruptions(source)]
    names = list(rows[0].corruptions(source)[0].accuracy)
    shares = np.array(
        [np.mean([list(each.accuracy.values()) for each in row.corruptions(source)], (0, 2)) for row in rows]
    )
    figure = Figure(figsize=(WIDTH, 0.6 + 0.28 * len(rows)))
    axes = figure.subplots()
    _draw_shares(axes, shares, shares)
    axes.set_yticks(np.arange(len(rows)) + 0.5, [shorten(row.label) for row in rows])
    short = [name.replace("_transform", "").replace("_compression", "").replace("_", "\n") for name in names]
    axes.set_xticks(np.arange(len(names)) + 0.5, short, size=8)
    _as_matrix(axes)
    return figure


@embedded
def transfer(found: Transfer) -> Figure:
    """Draws each target's accuracy under each source's attack."""
    shares, side = found.correct.mean(-1), min(0.55 * len(found.names), 9)
    figure = Figure(figsize=(3.5 + 1.2 * side, 1 + 0.8 * side))
    axes = figure.subplots()
    _draw_shares(axes, shares, (shares - shares.min()) / (np.ptp(shares) or 1))
    _number_the_rows(axes, found.names)
    axes.set(ylabel="source of the attack")
    axes.set_title("target", loc="center")
    return figure


def _draw_shares(axes: Any, shares: np.ndarray, darkness: np.ndarray) -> None:
    """Writes each share in percent, on a blue whose `darkness` is from 0 to 1."""
    axes.pcolormesh(darkness, cmap="Blues", vmin=0, vmax=1.15, edgecolors="white", linewidth=1)
    for (i, j), share in np.ndenumerate(shares):
        color = "white" if darkness[i, j] > 0.65 else "#1d2430"
        axes.text(j + 0.5, i + 0.5, f"{100 * share:.0f}", ha="center", va="center", size=8, color=color)


def _number_the_rows(axes: Any, names: list[str]) -> None:
    """Labels a square matrix: its rows by name and number, and its columns by number."""
    places = np.arange(len(names)) + 0.5
    axes.set_yticks(places, [f"{shorten(name)} ({n})" for n, name in enumerate(names, start=1)])
    axes.set_xticks(places, map(str, range(1, len(names) + 1)))
    _as_matrix(axes)


def _as_matrix(axes: Any) -> None:
    axes.invert_yaxis()
    axes.grid(False)
    axes.spines[:].set_visible(False)
    axes.tick_params(labeltop=True, labelbottom=False)
