"""Groups runs into the tables of a joint report, and into the rows of each table."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from arobust.config.paper import Counterpart
from arobust.report import captions, published, statistics, varied_keys
from arobust.report.stored_run import StoredEvaluation, StoredRun
from arobust.runs.analysis import Analysis
from arobust.runs.checkpoint_choice import BEST
from arobust.runs.provenance import NO_TRAINING, are_seeds, training_method
from arobust.runs.results import CorruptionScores, Results

_NEXT_TO_NOTHING = 0.01  # as a worst case


class Member(NamedTuple):
    """One seed of a row: a run, and one of its evaluations. `is_best` says that it stands for the best checkpoint."""

    run: StoredRun
    evaluation: StoredEvaluation
    is_best: bool = False

    @property
    def results(self) -> Results:
        return self.evaluation.results

    @property
    def is_last(self) -> bool:
        return self.results.step >= self.run.total_steps

    @property
    def analysis(self) -> Analysis | None:
        """The run's weight analysis, if it is of the weights that were evaluated and found any layers."""
        found = self.run.analysis
        return found if found and found.layers and found.weights_sha256 == self.results.weights_sha256 else None


@dataclasses.dataclass(eq=False)
class Row:
    """Runs that differ only in their seed, shown as one row of a table."""

    members: list[Member]
    name: str = ""  # of its runs
    label: str = ""  # that name, and which checkpoint it is

    @property
    def run(self) -> StoredRun:
        """The first seed's run, which stands for all of them wherever the seed does not matter."""
        return self.members[0].run

    @property
    def epoch(self) -> float:
        """How many epochs the first seed's weights were trained for."""
        epochs = self.run.training.settings.train.epochs if self.run.training else 0
        return epochs * self.members[0].results.step / max(self.run.total_steps, 1)

    @property
    def counterpart(self) -> Counterpart:
        """The paper's experiment, whose figures are of the run's own test set alone."""
        return Counterpart() if self.members[0].results.test_set else self.run.counterpart

    @property
    def method(self) -> str:
        return training_method(self.run.training.settings.train) if self.run.training else NO_TRAINING

    @functools.cached_property
    def correct(self) -> dict[str, np.ndarray]:
        """The verdicts of "clean", each column and, if there is any, "worst_case", as bool arrays of (seed, example).

        Where other suites ran beside `paper`, its own attacks are also taken together, as in the paper's tables.
        """
        verdicts = [member.evaluation.verdicts.correct for member in self.members]
        columns = {name: np.stack([each[name] for each in verdicts]) for name in verdicts[0]}
        results, groups = self.members[0].results, {}
        if "," in results.suite and {"paper", "paper_pgd"} & set(results.suite.split(",")):
            groups["paper_worst_case"] = [name for name in columns if name in published.COLUMNS]
        groups["worst_case"] = list(columns)
        together = {group: np.logical_and.reduce([columns[name] for name in names]) for group, names in groups.items()}
        return columns | (together if results.columns else {})

    @property
    def analyses(self) -> list[Analysis]:
        return [member.analysis for member in self.members if member.analysis]

    @property
    def with_curves(self) -> list[StoredEvaluation]:
        return [member.evaluation for member in self.members if member.results.curves]

    @property
    def worst_case(self) -> float:
        return float(self.correct["worst_case"].mean())

    def surviving(self, threats: Collection[str]) -> np.ndarray:
        """Returns, by (seed, example), which images withstood all attacks under these threats."""
        columns = [name for name, info in self.members[0].results.columns.items() if info.norm in threats]
        return np.logical_and.reduce([self.correct[name] for name in ("clean", *columns)])

    @property
    def warnings(self) -> list[str]:
        return list(dict.fromkeys(text for member in self.members for text in member.run.warnings(member.results)))

    def sparsity(self, measure: str, kind: str = "all") -> float | None:
        """Returns a measure of one kind of weights, averaged over the seeds, or None if there are none of that kind."""
        values = [getattr(each.summary[kind], measure) for each in self.analyses if kind in each.summary]
        return float(np.mean(values)) if values else None

    def corruptions(self, source: str) -> list[CorruptionScores]:
        """Returns the scores of each seed that was evaluated on corrupted images from `source`."""
        found = [member.results.corruptions for member in self.members]
        return [scores for scores in found if scores and scores.source == source]

    def monitored(self, name: str) -> dict[float, float]:
        """Returns a value of the training log by epoch, averaged over the seeds."""
        values = defaultdict(list)
        for record in (record for member in self.members for record in member.run.metrics if name in record):
            values[record["epoch"]].append(record[name])
        return {epoch: float(np.mean(each)) for epoch, each in sorted(values.items())}

    @property
    def departures(self) -> list[str]:
        """The ways in which this row's training, data or evaluation differs from the paper's, a phrase each.

        There are none if the paper has no such experiment.
        """
        if not self.counterpart.experiment:
            return []
        results, paper, total_steps = self.members[0].results, self.counterpart, self.run.total_steps
        found = [*paper.departures, *(note.rstrip(".") for note in results.data_notes)]
        if self.members[0].is_best:
            found.append("it is the checkpoint that did best on held-out training images")
        elif results.step < total_steps:
            found.append(f"it was evaluated at step {results.step:,} of {total_steps:,}")
        if results.examples < paper.test_examples:
            found.append(f"it was evaluated on {results.examples:,} of the {paper.test_examples:,} test images")
        return found

    def on_the_leaderboard(self, column: str) -> float | None:
        """Returns RobustBench's figure in percent, beside a clean accuracy or a strong attack at its radius."""
        results = self.members[0].results
        entry, info = self.run.baseline(results), results.columns.get(column)
        if entry is None or info is None:
            return entry.clean if entry and column == "clean" else None
        is_alike = (info.norm, results.radius(column), info.strength) == (entry.norm, entry.eps, "standard")
        return entry.robust if is_alike and not info.is_targeted else None

    def published(self, column: str) -> float | None:
        """Returns the paper's figure in percent, if it has one for this attack at this radius."""
        results, paper = self.members[0].results, self.counterpart
        if results.targets_sha256 and column != "clean":
            return None
        if column.endswith("worst_case"):
            suites = [results.suite] if column == "worst_case" else results.suite.split(",")
            is_the_papers = results.eps == paper.radii and "paper" in suites
            return published.figure(paper.experiment, "worst_case") if is_the_papers else None
        if column in results.columns and results.radius(column) != paper.radii.get(results.columns[column].norm):
            return None
        return published.figure(paper.experiment, column)


@dataclasses.dataclass
class Comparison:
    """One table: rows that met the same attacks, at the same radii, on the same images. The most robust is first.

    `history` has a row for every checkpoint that was evaluated. Only the newest and the best are ranked, since picking
    among the others would choose on test images.
    `is_first_sight` is false if an earlier table has the same rows, and so has shown their training and weights.
    """

    rows: list[Row]
    title: str
    history: list[Row]
    is_first_sight: bool = True

    @property
    def first_results(self) -> Results:
        """The results of one run, for what all rows share: the data set, suite, radii and columns."""
        return self.rows[0].members[0].results

    @functools.cached_property
    def keys(self) -> list[str]:
        """The config keys in which the rows of a grid or an ablation differ."""
        return varied_keys.find([row.run for row in self.rows])

    @property
    def earlier(self) -> list[Row]:
        """The rows of `history` that the ranking leaves out."""
        ranked = {member.evaluation.folder.path for row in self.rows for member in row.members}
        return [row for row in self.history if any(each.evaluation.folder.path not in ranked for each in row.members)]

    @property
    def has_counterpart(self) -> bool:
        return any(row.counterpart.experiment for row in self.rows)

    @property
    def columns(self) -> list[str]:
        return list(self.rows[0].correct)

    @property
    def shown_columns(self) -> list[str]:
        """The columns that tables show. The worst case of a single attack would only repeat it."""
        return self.columns[:2] if len(self.first_results.columns) == 1 else self.columns

    @property
    def is_ranked(self) -> bool:
        """Whether any attack was run. Without one, the rows have no worst case, and go by name."""
        return bool(self.first_results.columns)

    @functools.cached_property
    def p_values(self) -> np.ndarray:
        """The adjusted p-value of the difference in the worst case, for each pair of rows."""
        return statistics.compare_all([row.correct["worst_case"] for row in self.rows])

    def ranks(self, index: int) -> tuple[int, ...]:
        """Returns the best and the worst rank that a row may have, or nothing if the rows are not ranked."""
        return statistics.possible_ranks(self.p_values, index) if self.is_ranked else ()

    @property
    def corruption_sources(self) -> list[str]:
        scores = [member.results.corruptions for row in self.rows for member in row.members]
        return sorted({each.source for each in scores if each})

    def vanilla_baseline(self, row: Row) -> Row | None:
        """Returns the row that was trained like `row` but without an attack, if the table has one."""

        def shared(row: Row) -> dict[str, Any]:
            adversarial = ("train.method", "train.options", "train.trades_beta", "train.awp_", "attack.")
            return {key: value for key, value in row.run.training_values.items() if not key.startswith(adversarial)}

        alike = [other for other in self.rows if other.method == "vanilla" and shared(other) == shared(row)]
        return min(alike, key=lambda other: other.members[0].is_best != row.members[0].is_best, default=None)

    @functools.cached_property
    def correlations(self) -> dict[str, statistics.Estimate]:
        """The rank correlation of the Gini index with the worst case, keyed by a phrase such as "4 PGD rows".

        The paper's claim is about networks trained alike, so methods are mixed only if none has enough rows.
        """
        rows = [row for row in self.rows if row.analyses and self.is_ranked]

        def over(name: str, rows: list[Row]) -> dict[str, statistics.Estimate]:
            points = [row.sparsity("gini") or 0.0 for row in rows], [row.worst_case for row in rows]
            return {f"{len(rows)} {name}": rho} if (rho := statistics.rank_correlation(*points)) else {}

        found: dict[str, statistics.Estimate] = {}
        methods = {row: captions.method_name(row.run.training) for row in rows}
        for method in dict.fromkeys(methods.values()):
            found |= over(f"{method} rows", [row for row in rows if methods[row] == method])
        return found or over("rows of mixed training methods", rows)


def compare(runs: Sequence[StoredRun]) -> list[Comparison]:
    """Groups the runs' evaluations into tables, with the most telling one first."""
    members = [Member(run, each) for run in runs for each in sorted(run.evaluations, key=lambda each: each.folder.path)]
    tables = _group(members, _share_a_table)
    titles = captions.distinct_titles([first.results for first, *_ in tables])
    found = [
        Comparison(_ranked(_labelled(_rows(members))), title, _history(members))
        for members, title in zip(tables, titles, strict=True)
    ]
    found = sorted(found, key=functools.partial(_precedence, among=found))
    shown = [{(each.run.name, each.results.step) for row in table.rows for each in row.members} for table in found]
    for place, table in enumerate(found):
        table.is_first_sight = shown[place] not in shown[:place]
    return found


def _precedence(comparison: Comparison, among: Sequence[Comparison]) -> tuple[float, ...]:
    """Orders tables: the runs' own weights and images, strong attacks, more rows and norms, and lower figures first.

    Radii that leave no row anything come late, unless that table refutes another at the same radii.
    """
    results, rows = comparison.first_results, comparison.rows
    left = [row.worst_case for row in rows] if comparison.is_ranked else [0]
    is_aside = bool(results.test_set) or not any(each.is_best or each.is_last for row in rows for each in row.members)
    is_empty = max(left) < _NEXT_TO_NOTHING and sum(each.first_results.eps == results.eps for each in among) == 1
    kind = not comparison.is_ranked, is_aside, results.is_upper_bound, is_empty
    return *kind, -len(rows), -results.examples, -len(results.eps), sum(left)


def _group(members: list[Member], belong_together: Callable[[Member, Member], bool]) -> list[list[Member]]:
    """Puts each member into the first group that it belongs to with all of that group's members."""
    groups: list[list[Member]] = []
    for member in members:
        group = next((group for group in groups if all(belong_together(member, other) for other in group)), None)
        groups.append([member]) if group is None else group.append(member)
    return groups


def _share_a_table(first: Member, second: Member) -> bool:
    ours, theirs = first.results, second.results
    return ours.is_comparable(theirs) and (ours.dataset, ours.columns) == (theirs.dataset, theirs.columns)


def _share_a_row(first: Member, second: Member) -> bool:
    ours, theirs = (BEST if member.is_best else member.results.step for member in (first, second))
    return ours == theirs and are_seeds((first.run.training, first.results), (second.run.training, second.results))


def _rows(members: list[Member]) -> list[Row]:
    """Returns the rows of each run's best and newest weights."""
    shown = []
    for member in members:
        step, newest = member.results.step, max(each.results.step for each in members if each.run is member.run)
        shown += [member._replace(is_best=True)] * (is_best := step == member.run.best_step)
        shown += [member] * (step == newest and (member.is_last or not is_best))
    rows = map(Row, _group(shown, _share_a_row))
    return [row for row in rows if not all(each.is_best and each.is_last for each in row.members)]


def _history(members: list[Member]) -> list[Row]:
    rows = _labelled(list(map(Row, _group(members, _share_a_row))))
    return sorted(rows, key=lambda row: (row.name, row.epoch))


def _ranked(rows: list[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: (-row.worst_case if "worst_case" in row.correct else 0, row.label))


def _labelled(rows: list[Row]) -> list[Row]:
    """Labels the rows by a grid's keys or their runs' names, without seeds if that is unambiguous."""

    def checkpoint(row: Row) -> str:
        first = row.members[0]
        if first.is_best:
            return " (best)"
        if first.results.step < first.run.total_steps:
            return f" (step {first.results.step:,})"
        return " (last)" * (first.run.best_step is not None)

    names = varied_keys.labels([row.run for row in rows]) or [
        ", ".join(dict.fromkeys(varied_keys.without_seed(member.run.name) for member in row.members)) for row in rows
    ]
    labels = [name + checkpoint(row) for name, row in zip(names, rows, strict=True)]
    for row, name, label in zip(rows, names, labels, strict=True):
        row.name = name if labels.count(label) == 1 else ", ".join(member.run.name for member in row.members)
        row.label = row.name + checkpoint(row)
    return rows
