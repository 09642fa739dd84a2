"""Builds a comparison's tables as cells of plain text, for `render` to write in any format."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from arobust.attacks.threats import norm_title
from arobust.report import captions, published, statistics, varied_keys
from arobust.report.captions import KINDS, describe_column, method_name, strength_notes
from arobust.report.comparison import Comparison, Row
from arobust.report.stored_run import StoredEvaluation, StoredRun
from arobust.runs import figures

_EPOCHS_SHOWN, _CLASSES_SHOWN = 10, 12


class Cell(NamedTuple):
    """A table cell. `detail`, such as an interval, and `paper`, the paper's figure, are shown smaller than `text`."""

    text: str
    detail: str = ""
    paper: str = ""


class Table(NamedTuple):
    """A table with notes below it. Its first `text_columns` are aligned left, and the rest right."""

    title: str
    headers: list[Cell]
    rows: list[list[Cell]]
    notes: list[str]
    text_columns: int = 1


def finding(comparison: Comparison) -> str:
    """Returns one sentence that names the most robust row, and says whether its lead is significant."""
    if not comparison.is_ranked:
        return "No attack was run, so this table says nothing of robustness."
    best, *others = comparison.rows
    score = f"{captions.bound('worst_case', comparison.first_results)}{_percent(best.worst_case)}%"
    tied = [row.label for row, p in zip(others, comparison.p_values[0, 1:], strict=True) if p >= statistics.LEVEL]
    if not others:
        return f"{best.label} keeps {score} in the worst case."
    if not best.worst_case:
        return "No row keeps a single image in the worst case."
    if comparison.first_results.is_upper_bound:
        return f"{best.label} keeps the most, {score}, but weak attacks cannot say which is the most robust."
    if not tied:
        caveat = ", though from one seed" if len(best.members) == 1 else ""
        return f"{best.label} is the most robust: its worst case of {score} is significantly the best{caveat}."
    rivals = " or ".join(tied) if len(tied) <= 3 else f"{len(tied)} other rows"
    return f"{best.label} leads, at {score} in the worst case, but cannot be told apart from {rivals}."


def all_tables(comparison: Comparison) -> list[Table]:
    found = [
        ranking(comparison),
        earlier_checkpoints(comparison),
        distances(comparison),
        by_class(comparison),
        *corruptions(comparison),
    ]
    found += [sparsity(comparison), by_epoch(comparison)] if comparison.is_first_sight else []
    return [table for table in found if table.rows]


def ranking(comparison: Comparison) -> Table:
    """Returns the main table: each row's rank, and its accuracy under each attack."""
    baselines = {row: comparison.vanilla_baseline(row) for row in comparison.rows}
    shows_vanilla = any(baseline not in (None, row) for row, baseline in baselines.items())
    headers = [Cell("Rank"), Cell("Run", "network"), Cell("Training", "seeds")]
    keys = [] if varied_keys.labels([row.run for row in comparison.rows]) else comparison.keys  # or the names say them
    headers += [*map(Cell, keys), Cell("Params")]
    headers += [Cell("Vanilla", "clean")] if shows_vanilla else []
    headers += _attack_headers(comparison)
    lines = []
    for index, row in enumerate(comparison.rows):
        rank = "\N{EN DASH}".join(map(str, dict.fromkeys(comparison.ranks(index))))
        seeds = f"{len(row.members)} seed" + "s" * (len(row.members) > 1)
        line = [Cell(rank), _name(row)._replace(detail=row.run.model_name), Cell(method_name(row.run.training), seeds)]
        line += [Cell(varied_keys.text(row.run, key)) for key in keys]
        line += [Cell(captions.format_count(row.run.parameters))]
        line += [_vanilla_accuracy(row, baselines[row])] if shows_vanilla else []
        lines.append(line + [_accuracy(row, column) for column in comparison.shown_columns])
    notes = [
        *strength_notes(comparison.first_results),
        "Accuracy in percent, with its 95% interval over test images. With several seeds: their mean ± standard "
        "deviation.",
    ]
    notes += [
        "The worst case is the share of images that survive every attack. A rank such as 1\N{EN DASH}3 is a tie: "
        "paired tests of the worst case, image by image, with Holm's correction at 5%, leave those places open. With "
        "one seed they compare these weights, not the architectures."
    ] * comparison.is_ranked
    if comparison.first_results.dataset == "imagenet" and comparison.has_counterpart:
        notes.append("The paper does not give its L2 and L1 radii on ImageNet, so its figures may be for others.")
    notes += _grouped(comparison, lambda row: captions.describe_baseline(row.run.baseline(row.members[0].results)))
    notes += [f"† {line}" for line in _grouped(comparison, _departure_note)]
    notes += _grouped(comparison, lambda row: [] if row.departures else row.members[0].results.data_notes)
    return Table("Robustness", headers, lines, notes, text_columns=3 + len(keys))


def _attack_headers(comparison: Comparison) -> list[Cell]:
    described = [describe_column(column, comparison.first_results) for column in comparison.shown_columns]
    return [Cell(name, radius and f"radius {radius}") for name, radius in described]


def earlier_checkpoints(comparison: Comparison) -> Table:
    """Returns the accuracies of the checkpoints that were evaluated but are not ranked."""
    lines = [
        [
            Cell(row.label),
            Cell(f"{row.epoch:.4g}"),
            *(_accuracy(row, name)._replace(paper="") for name in comparison.shown_columns),
        ]
        for row in comparison.earlier
    ]
    note = "They are not ranked: the best of them would be chosen on test images, and so look better than it is."
    return Table("Earlier checkpoints", [Cell("Run"), Cell("Epoch"), *_attack_headers(comparison)], lines, [note])


def warnings(comparison: Comparison) -> list[str]:
    return _grouped(comparison, lambda row: row.warnings) + earlier_warnings(comparison)


def earlier_warnings(comparison: Comparison) -> list[str]:
    ranked = {text for row in comparison.rows for text in row.warnings}
    return [f"{row.label}: {text}" for row in comparison.earlier for text in row.warnings if text not in ranked]


def data_notes(comparison: Comparison) -> list[str]:
    return _grouped(comparison, lambda row: row.members[0].results.data_notes)


def distances(comparison: Comparison) -> Table:
    """Returns each row's median distance to an adversarial image in each norm, over the images of all its seeds."""
    found = {
        row: [each.verdicts.distances for each in row.with_curves if each.verdicts.distances] for row in comparison.rows
    }
    norms = next((list(seeds[0]) for seeds in found.values() if seeds), [])

    def median(seeds: list[Mapping[str, np.ndarray]], norm: str) -> Cell:
        value = figures.median_distance(np.concatenate([each[norm] for each in seeds]))
        return Cell(figures.format_distance(norm, value))

    lines = [[_name(row), *(median(seeds, norm) for norm in norms)] for row, seeds in found.items() if seeds]
    note = "Of the images that each network classifies correctly, so a less accurate one is judged on easier images."
    return Table("Median distance", [Cell("Run"), *(Cell(norm_title(norm)) for norm in norms)], lines, [note])


def by_class(comparison: Comparison) -> Table:
    """Returns each row's worst class and, unless there are many, its accuracy on each."""
    labels, names = comparison.rows[0].members[0].evaluation.verdicts.labels, comparison.rows[0].run.class_names
    classes, lines = np.unique(labels), []
    shown = classes if len(classes) <= _CLASSES_SHOWN else classes[:0]
    for row in comparison.rows if len(classes) > 1 else ():
        shares = figures.by_class(row.correct[comparison.columns[-1]].mean(0), labels, 0)
        worst = Cell(names[np.nanargmin(shares)], _percent(np.nanmin(shares)))
        lines.append([_name(row), worst, *(Cell(_percent(shares[each])) for each in shown)])
    headers = [
        Cell("Run"),
        Cell("Worst class"),
        *(Cell(names[each], f"{(labels == each).sum():,} images") for each in shown),
    ]
    note = f"{'The worst case' if comparison.is_ranked else 'Clean accuracy'}, in percent."
    return Table("Accuracy by class", headers, lines, [note], text_columns=2)


def of_each_class(run: StoredRun, evaluation: StoredEvaluation) -> Table:
    """Returns one evaluation's accuracies, with a row for each class."""
    results, (labels, correct, *_) = evaluation.results, evaluation.verdicts
    columns = correct | ({"worst_case": evaluation.robust} if len(results.columns) > 1 else {})
    shares, names = [figures.by_class(each, labels, 0) for each in columns.values()], run.class_names
    lines = [
        [Cell(names[label]), Cell(f"{count:,}"), *(Cell(_percent(each[label])) for each in shares)]
        for label, count in zip(*np.unique(labels, return_counts=True), strict=True)
    ]
    return Table(
        "", [Cell("Class"), Cell("Images"), *(Cell(*describe_column(name, results)) for name in columns)], lines, []
    )


def corruptions(comparison: Comparison) -> list[Table]:
    """Returns a table of corruption scores for each source, since regenerated images are not the official ones."""
    tables = []
    for source in comparison.corruption_sources:
        scored = [(row, scores) for row in comparison.rows if (scores := row.corruptions(source))]
        scored.sort(key=lambda pair: np.mean([each.mean_error for each in pair[1]]))
        errors = {"mean_error": "Mean error", "normalized_mce": "mCE over AlexNet's"}
        errors = {key: name for key, name in errors.items() if getattr(scored[0][1][0], key) is not None}
        headers = ["Run", "Clean", *(f"Severity {level}" for level in range(1, 6)), "Mean accuracy", *errors.values()]
        lines = []
        for row, scores in scored:
            levels = np.mean([list(each.accuracy.values()) for each in scores], axis=(0, 1))
            line = [_name(row), *(Cell(_percent(share)) for share in (row.correct["clean"].mean(), *levels))]
            accuracy = _over_seeds([each.mean_accuracy for each in scores])
            line += [Cell(accuracy, paper=_paper(row.published("corruptions")))]
            lines.append(line + [Cell(_over_seeds([getattr(each, key) for each in scores])) for key in errors])
        note = f"In percent: plain means over the 15 corruptions, in their {scored[0][1][0].edition} px edition."
        tables.append(Table(f"Common corruptions ({source})", list(map(Cell, headers)), lines, [note]))
    return tables


def sparsity(comparison: Comparison) -> Table:
    rows = [row for row in comparison.rows if row.analyses]
    kinds = [kind for kind in KINDS if any(row.sparsity("gini", kind) is not None for row in rows)]
    headers = [Cell("Run"), Cell("Gini"), Cell("Hoyer"), Cell("Near zero"), *(Cell("Gini", KINDS[k]) for k in kinds)]
    lines = []
    for row in rows:
        indices = [row.sparsity(name) for name in ("gini", "hoyer", "near_zero")]
        indices += [row.sparsity("gini", kind) for kind in kinds]
        line = [_name(row), *(Cell("" if value is None else f"{value:.3f}") for value in indices)]
        lines.append([*line, Cell(f"{row.sparsity('l1_norm'):,.0f}"), Cell(f"{row.sparsity('spectral_norm'):.2f}")])
    notes = [
        "Higher is sparser. Indices are means over layers, by size. Normally distributed weights have Gini 0.414, "
        "Hoyer 0.202 and 0.080 near zero, which is within a tenth of the layer's root mean square.",
        *correlations(comparison),
    ]
    return Table("Weight sparsity", [*headers, Cell("L1 norm", "sum"), Cell("Spectral norm", "largest")], lines, notes)


def correlations(comparison: Comparison) -> list[str]:
    return [
        f"Spearman's correlation of Gini with the worst case, over {rows}: {rho.value:.2f} (95% interval "
        f"{rho.low:.2f} to {rho.high:.2f}), {'significant' if rho.low * rho.high > 0 else 'not significant'}."
        for rows, rho in comparison.correlations.items()
    ]


def by_epoch(comparison: Comparison) -> Table:
    """Returns each row's robust training and test accuracy at up to ten of the monitored epochs."""
    tests = {row: test for row in comparison.rows if (test := row.monitored("test_robust_accuracy"))}
    epochs = sorted({epoch for test in tests.values() for epoch in test}, reverse=True)
    epochs = sorted(epochs[:: max(-(-len(epochs) // _EPOCHS_SHOWN), 1)])
    lines = []
    for row, test in tests.items():
        train, paper = row.monitored("train_robust_accuracy"), published.by_epoch(row.run.counterpart.experiment)
        ours = {epoch: f"{_percent(train[epoch])} / {_percent(test[epoch])}" for epoch in epochs if epoch in test}
        theirs = {epoch: "paper {:.2f} / {:.2f}".format(*pair) for epoch, pair in paper.items()}
        lines.append([_name(row), *(Cell(ours.get(epoch, ""), paper=theirs.get(epoch, "")) for epoch in epochs)])
    sizes = (
        each.run.training.settings.train.monitor_examples for row in tests for each in row.members if each.run.training
    )
    note = (
        f"Training / test accuracy in percent, {captions.describe_monitor(sizes)}. It is at most this, as it is under "
        "PGD-20 alone, in each run's own training norm and radius."
    )
    return Table("Robust accuracy by epoch", [Cell("Run"), *(Cell(f"{epoch:g}") for epoch in epochs)], lines, [note])


def _grouped(comparison: Comparison, remarks: Callable[[Row], list[str]]) -> list[str]:
    """Returns each distinct remark once, preceded by the labels of the rows that it is about."""
    labels = defaultdict(list)
    for row in comparison.rows:
        for remark in remarks(row):
            labels[remark].append(row.label)
    return [
        f"{'Every row' if len(names) == len(comparison.rows) else ', '.join(names)}: {remark}"
        for remark, names in labels.items()
    ]


def _departure_note(row: Row) -> list[str]:
    return [f"departs from the paper, as {'; '.join(row.departures)}."] if row.departures else []


def _name(row: Row) -> Cell:
    return Cell(row.label + " †" * bool(row.departures))


def _accuracy(row: Row, column: str) -> Cell:
    _, low, high = statistics.accuracy(row.correct[column])
    text = captions.bound(column, row.members[0].results) + _over_seeds(row.correct[column].mean(axis=1))
    theirs = row.on_the_leaderboard(column)
    beside = _paper(row.published(column)) if theirs is None else f"RobustBench {theirs:.2f}"
    return Cell(text, f"{_percent(low)}\N{EN DASH}{_percent(high)}", beside)


def _vanilla_accuracy(row: Row, baseline: Row | None) -> Cell:
    """Returns the clean accuracy of `baseline`, which is `row` trained without an attack, and the paper's figure."""
    paper = published.figure(row.counterpart.experiment.replace(f":{row.method}", ":vanilla"), "clean")
    return Cell(_percent(baseline.correct["clean"].mean()) if baseline else "", paper=_paper(paper))


def _over_seeds(shares: Any) -> str:
    return _percent(np.mean(shares)) + (f" ± {_percent(np.std(shares, ddof=1))}" if len(shares) > 1 else "")


def _percent(share: Any) -> str:
    return f"{100 * share:.1f}"


def _paper(figure: float | None) -> str:
    return "" if figure is None else f"paper {figure:.2f}"
