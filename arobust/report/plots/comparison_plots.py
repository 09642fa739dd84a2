"""Draws the figures of a joint report. They must stay legible from two rows to sixty."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from arobust.attacks.threats import format_radius, norm_title
from arobust.report import statistics, tables, varied_keys
from arobust.report.captions import KINDS, method_name
from arobust.report.comparison import Comparison, Row
from arobust.report.plots import curves, run_plots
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
from arobust.runs import log_terms
from arobust.runs.columns import weak_norms

_PALETTE = (BLUE, ORANGE, GREEN, PURPLE, GRAY)
_FAMILY_COLORS = {"CNN": BLUE, "transformer": ORANGE, "hybrid": GREEN, "other": GRAY}
_MARKERS = {"pgd": "o", "trades": "D", "vanilla": "X", "mart": "P", "max": "^", "eat": "v", "ramp": "<"}
_LINES = {"pgd": "-", "trades": "--", "vanilla": ":"}


@embedded
def accuracy_by_norm(comparison: Comparison) -> Figure:
    """Draws each row's clean accuracy, its accuracy under all attacks of each threat, and its worst case."""
    rows, shared = comparison.rows, comparison.first_results
    panels: dict[str, list[str]] = {"Clean": []}
    for norm, eps in shared.eps.items():
        is_weak = norm in weak_norms(shared.columns)
        panels[f"{norm_title(norm)} at {format_radius(norm, eps)}" + ", at most" * is_weak] = [norm]
    if len(shared.eps) > 1:  # or it would repeat the panel before it
        panels["Worst case" + ", at most" * shared.is_upper_bound] = list(shared.eps)
    figure = Figure(figsize=(WIDTH, 1.2 + 0.26 * len(rows)))
    for axes, (title, threats) in zip(panels_of(figure, len(panels), 5, sharey=True), panels.items(), strict=True):
        for place, row in enumerate(rows):
            value, low, high = statistics.accuracy(row.surviving(threats))
            axes.errorbar(value, place, xerr=[[value - low], [high - value]], clip_on=False, **_point(comparison, row))
        axes.set(title=title, ylim=(len(rows) - 0.5, -0.5))
        axes.set_yticks(range(len(rows)), [shorten(row.label) for row in rows])
        axes.locator_params("x", nbins=4, steps=[1, 2, 5, 10])
        axes.set_xlim(*np.clip(axes.get_xlim(), 0, 1))
        as_percent(axes, "x")
    _point_legend(figure, comparison, rows)
    return figure


@embedded
def accuracy_against_keys(comparison: Comparison) -> Figure | None:
    """Draws a panel for each numeric key of a grid. A line joins the rows that are alike in everything else."""
    panels = {key: lines for key in comparison.keys if (lines := _lines_along(comparison, key))}
    if not panels:
        return None
    figure = Figure(figsize=(WIDTH if len(panels) > 1 else 0.6 * WIDTH, 3.6))
    for axes, (key, lines) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        for (name, rows), color in zip(lines.items(), itertools.cycle(_PALETTE)):
            value, low, high = np.array([statistics.accuracy(row.correct["worst_case"]) for row in rows.values()]).T
            label = f" {shorten(name, 44)}"
            axes.errorbar(list(rows), value, [value - low, high - value], color=color, marker="o", label=label)
            axes.plot(list(rows), [row.correct["clean"].mean() for row in rows.values()], ":", color=color)
        ticks = {x: varied_keys.text(row.run, key) for rows in lines.values() for x, row in rows.items()}
        axes.set(xlabel=key, xscale="log" if 0 < 10 * min(ticks) <= max(ticks) else "linear")
        axes.set_xticks(list(ticks), ticks.values())
        axes.minorticks_off()
        as_percent(axes)
        if len(lines) > 1:
            axes.legend(fontsize=8)
    return figure


def _lines_along(comparison: Comparison, key: str) -> dict[str, dict[float, Row]]:
    """Returns rows by their value of a numeric key, in groups that are named by what else sets them apart."""
    others, lines = [each for each in comparison.keys if each != key], defaultdict[str, dict[float, Row]](dict)
    for row in sorted(comparison.rows, key=lambda row: (varied_keys.number(row.run, key) or 0, row.label)):
        if (value := varied_keys.number(row.run, key)) is not None:
            name = varied_keys.describe(row.run, others, [each.run for each in comparison.rows])
            lines[name + " (best)" * row.members[0].is_best][value] = row
    return {name: rows for name, rows in sorted(lines.items()) if len(rows) > 1}


@embedded
def radius_curves(comparison: Comparison) -> Figure | None:
    """Draws accuracy against radius in each norm, averaged over each row's seeds."""
    seeds = {row: found for row in comparison.rows if (found := row.with_curves)}
    if not seeds:
        return None
    figure = _with_line_legend(comparison, list(seeds))
    curves.draw(figure, [(found, _line(comparison, row)) for row, found in seeds.items()])
    return figure


@embedded
def accuracy_by_checkpoint(comparison: Comparison) -> Figure | None:
    """Draws each run's evaluated checkpoints by epoch, beside the monitor's PGD under the same threats."""
    by_name = (list(rows) for _, rows in itertools.groupby(comparison.history, key=lambda row: row.name))
    series, shared = [rows for rows in by_name if len(rows) > 1], comparison.first_results
    if not (comparison.earlier and comparison.is_ranked and series):
        return None

    def trained(row: Row) -> list[str]:
        """Returns the threats of the monitor, if they were all evaluated at its radii on its test set."""
        radii = row.run.monitor_radii
        return (
            list(radii)
            if radii.items() <= shared.eps.items() and not (shared.test_set or shared.targets_sha256)
            else []
        )

    panels = {"Under the threats of training": trained} if any(trained(rows[0]) for rows in series) else {}
    if any(set(trained(rows[0])) != set(shared.eps) for rows in series):
        panels["Worst case"] = lambda row: list(shared.eps)
    figure = Figure(figsize=(WIDTH if len(panels) > 1 else 0.65 * WIDTH, 3.4))
    styles = {f"the suite {shared.suite}": {"color": "#5b6472", "marker": "o"}}
    colors = dict(zip((rows[0].name for rows in series), _palette(len(series)), strict=False))
    for axes, (title, threats) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        for rows in (rows for rows in series if threats(rows[0])):
            value, low, high = np.array([statistics.accuracy(row.surviving(threats(row))) for row in rows]).T
            epochs, color = [row.epoch for row in rows], colors[rows[0].name]
            axes.plot(epochs, value, color=color, marker="o")
            axes.fill_between(epochs, low, high, color=color, alpha=0.15, linewidth=0)
            if threats is trained and (monitor := rows[0].monitored("test_robust_accuracy")):
                axes.plot(list(monitor), list(monitor.values()), "--", color=color, marker="x")
                styles["the monitor's PGD-20"] = {"color": "#5b6472", "linestyle": "--", "marker": "x"}
        axes.set(title=title, xlabel="epoch", ylim=(0, None))
        axes.locator_params("x", integer=True)
        as_percent(axes)
    _legend(
        figure,
        styles | {name: {"color": color, "linewidth": 5} for name, color in colors.items() if len(colors) > 1},
        4,
    )
    return figure


@embedded
def sparsity_against_accuracy(comparison: Comparison) -> Figure | None:
    rows = [row for row in comparison.rows if row.analyses]
    if len(rows) < 2 or not rows[0].worst_case:
        return None
    figure = Figure(figsize=(WIDTH, 3.8 if len(rows) < 12 else 6))
    axes = figure.subplots()
    for row in rows:
        (value, low, high), gini = statistics.accuracy(row.correct["worst_case"]), row.sparsity("gini") or 0.0
        axes.errorbar(gini, value, yerr=[[value - low], [high - value]], **_point(comparison, row))
        name = shorten(row.label)
        axes.annotate(name, (gini, value), (6, 2), textcoords="offset points", size=7.5, color="#5b6472")
    axes.set_title("\n".join(tables.correlations(comparison)), size=9)
    axes.set(xlabel="Gini index of the weights (higher is sparser)", ylabel="worst-case accuracy", xmargin=0.12)
    as_percent(axes)
    _point_legend(figure, comparison, rows)
    return figure


@embedded
def weight_distributions(comparison: Comparison) -> Figure | None:
    """Draws the weight histogram of each row's first seed, all on one scale, as in the paper's Figure 1."""
    rows = [row for row in comparison.rows if row.analyses]
    if not rows:
        return None
    histograms = [histogram for row in rows if (histogram := row.analyses[0].histogram)]
    across = min(len(rows), 3 if len(rows) <= 9 else 4)
    down, limit = -(-len(rows) // across), np.median([each.limit for each in histograms])
    figure = Figure(figsize=(WIDTH, 0.5 + 1.55 * down))
    for place, (row, histogram) in enumerate(zip(rows, histograms, strict=True), start=1):
        axes = figure.add_subplot(down, across, place, xlim=(-limit, limit), yticks=[])
        run_plots.draw_histogram(axes, histogram)
        axes.set_title(shorten(row.label), size=9)
        axes.spines["left"].set_visible(False)
    kinds = [kind for kind in KINDS if any(kind in row.analyses[0].summary for row in rows)]
    _legend(figure, {KINDS[kind]: {"color": run_plots.KIND_COLORS[kind]} for kind in kinds})
    return figure


@embedded
def training_curves(comparison: Comparison) -> Figure | None:
    rows = [row for row in comparison.rows if row.monitored("loss")]
    if not rows:
        return None
    titles = {
        "loss": "Loss",
        "train_robust_accuracy": "Robust accuracy, training",
        "test_robust_accuracy": "Robust accuracy, test",
    }
    titles = {name: title for name, title in titles.items() if any(row.monitored(name) for row in rows)}
    terms = log_terms.of_objective(record for row in rows for record in row.run.metrics)
    titles |= {name: shorten(name) for name in terms}
    figure = _with_line_legend(comparison, rows)
    for axes, (name, title) in zip(panels_of(figure, len(titles), 3), titles.items(), strict=True):
        for row in rows:
            points = row.monitored(name)
            axes.plot(list(points), list(points.values()), marker="o" * (len(points) < 12), **_line(comparison, row))
        axes.set(title=title, xlabel="epoch", ylim=(None if name in terms else 0, None))
        axes.locator_params("x", integer=True)
        if name not in ("loss", *terms):
            as_percent(axes)
    return figure


def _point(comparison: Comparison, row: Row) -> dict[str, Any]:
    """Returns a row's marker, which shows the method. Its colour shows the family, if the table has several."""
    color = _FAMILY_COLORS[row.run.family] if _has_families(comparison) else _color(comparison, row)
    return {"color": color, "marker": _MARKERS.get(row.method, "s"), "markersize": 5.5, "linewidth": 1.2}


def _has_families(comparison: Comparison) -> bool:
    return len({row.run.family for row in comparison.rows}) > 1


def _point_legend(figure: Figure, comparison: Comparison, rows: Sequence[Row]) -> None:
    """Explains the families' colours and the methods' markers, each only if it tells rows apart."""
    families = {row.run.family: {"color": _FAMILY_COLORS[row.run.family], "linewidth": 5} for row in rows}
    methods = {
        method_name(row.run.training): _point(comparison, row) | {"color": "#5b6472", "linewidth": 0} for row in rows
    }
    if entries := (families if _has_families(comparison) else {}) | (methods if len(methods) > 1 else {}):
        _legend(figure, entries)


def _color(comparison: Comparison, row: Row) -> Any:
    """Returns the colour of a row's network, or of the row itself if network and method do not tell all apart."""
    rows = comparison.rows
    keys = [each.run.model_name for each in rows]
    if len(set(zip(keys, (each.method for each in rows), strict=True))) < len(rows):
        keys = [each.label for each in rows]
    return _palette(len(set(keys)))[sorted(set(keys)).index(keys[rows.index(row)])]


def _palette(count: int) -> list[Any]:
    colors = _PALETTE if count <= len(_PALETTE) else matplotlib.colormaps["tab20"](range(20))
    return list(itertools.islice(itertools.cycle(colors), count))


def _line(comparison: Comparison, row: Row) -> dict[str, Any]:
    """Returns a row's line style, whose dash shows the method."""
    return {"color": _color(comparison, row), "linestyle": _LINES.get(row.method, "-."), "linewidth": 1.4}


def _with_line_legend(comparison: Comparison, rows: Sequence[Row]) -> Figure:
    figure = Figure(figsize=(WIDTH, 3.1 + 0.2 * -(-len(rows) // 3)))
    _legend(figure, {row.label: _line(comparison, row) for row in rows}, columns=3)
    return figure


def _legend(figure: Figure, styles: dict[str, Any], columns: int = 8) -> None:
    handles = [Line2D([], [], **style) for style in styles.values()]
    # A leading space, since matplotlib may hide a label that starts with an underscore.
    figure.legend(handles, [f" {shorten(name, 44)}" for name in styles], loc="outside lower center", ncols=columns)
