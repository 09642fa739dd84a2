"""Which runs belong in one table, and which in one row of it."""

import dataclasses
import functools
import json
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from arobust.report import published, statistics
from arobust.report.captions import METHODS
from arobust.runtime import files


class Counterpart(NamedTuple):
    """How a run relates to the paper. `experiment` is the nearest of the paper's, or empty."""

    experiment: str
    departures: tuple[str, ...]
    radii: Mapping[str, float] = {}
    test_examples: int = 0


@dataclasses.dataclass(frozen=True)
class Run:
    """`recipe` is the part of the config that shapes the weights, without the seed."""

    name: str
    path: Path
    family: str
    training_keys: dict[str, Any]
    counterpart: Counterpart

    @functools.cached_property
    def facts(self) -> dict[str, Any]:
        return files.read_json(self.path / "run.json")

    @functools.cached_property
    def metrics(self) -> list[dict[str, Any]]:
        return files.read_json_lines(self.path / "metrics.jsonl")

    def evaluations(self) -> list["Member"]:
        """Those of the newest weights that have any."""
        found = [
            Member(self, path.parent, files.read_json(path)) for path in self.path.glob("evaluations/*/results.json")
        ]
        newest = max((member.results["step"] for member in found), default=0)
        return sorted((member for member in found if member.results["step"] == newest), key=lambda each: each.folder)


class Member(NamedTuple):
    """One run under one evaluation."""

    run: Run
    folder: Path
    results: dict[str, Any]

    def analysis(self) -> dict[str, Any]:
        """That of the evaluated weights, or nothing."""
        path = self.run.path / "analysis.json"
        found = files.read_json(path) if path.exists() else {}
        return found if found.get("weights_sha256") == self.results["weights_sha256"] and found["layers"] else {}


@dataclasses.dataclass(eq=False)
class Row:
    """Runs that differ in their seed alone."""

    members: list[Member]
    label: str = ""

    @property
    def run(self) -> Run:
        return self.members[0].run

    @property
    def method(self) -> str:
        return self.run.training_keys["train.method"] if self.run.training_keys["train.epochs"] else "untrained here"

    @functools.cached_property
    def correct(self) -> dict[str, np.ndarray]:
        """For each column and "worst_case", a bool array of (seed, example)."""
        verdicts = [files.read_arrays(member.folder / "verdicts.npz") for member in self.members]
        columns = {name: np.stack([each[name] for each in verdicts]) for name in verdicts[0] if name != "label"}
        return columns | {"worst_case": np.logical_and.reduce(list(columns.values()))}

    @functools.cached_property
    def analyses(self) -> list[dict[str, Any]]:
        return list(filter(None, (member.analysis() for member in self.members)))

    @property
    def worst_case(self) -> float:
        return float(self.correct["worst_case"].mean())

    @property
    def warnings(self) -> list[str]:
        return list(dict.fromkeys(text for member in self.members for text in member.results["warnings"]))

    def sparsity(self, measure: str, kind: str = "all") -> float | None:
        values = [each["summary"][kind][measure] for each in self.analyses if kind in each["summary"]]
        return float(np.mean(values)) if values else None

    def corruptions(self, source: str) -> list[dict[str, Any]]:
        found = [member.results.get("corruptions") for member in self.members]
        return [scores for scores in found if scores and scores["source"] == source]

    def monitored(self, name: str) -> dict[float, float]:
        """A logged value by epoch, averaged over the seeds."""
        values = defaultdict(list)
        for record in (record for member in self.members for record in member.run.metrics if name in record):
            values[record["epoch"]].append(record[name])
        return {epoch: float(np.mean(each)) for epoch, each in sorted(values.items())}

    @property
    def departures(self) -> list[str]:
        run, results = self.run, self.members[0].results
        found = [*run.counterpart.departures, *(note.rstrip(".") for note in results["data_notes"])]
        if results["step"] < run.facts["total_steps"]:
            found.append(f"it was evaluated at step {results['step']:,} of {run.facts['total_steps']:,}")
        if results["examples"] < run.counterpart.test_examples:
            found.append(
                f"it was evaluated on {results['examples']:,} of the {run.counterpart.test_examples:,} test images"
            )
        return found

    def published(self, column: str) -> float | None:
        """The paper's figure in percent, if it has one for this attack at this radius."""
        results, counterpart = self.members[0].results, self.run.counterpart
        norm = column.rpartition("_")[2]
        if column == "worst_case" and (results["suite"], results["eps"]) != ("paper", counterpart.radii):
            return None
        if norm in results["eps"] and results["eps"][norm] != counterpart.radii.get(norm):
            return None
        return published.figure(counterpart.experiment, column)


@dataclasses.dataclass
class Comparison:
    """Rows that met the same attacks, at the same radii, on the same images. The best worst case comes first."""

    rows: list[Row]

    @property
    def protocol(self) -> dict[str, Any]:
        return self.rows[0].members[0].results

    @property
    def columns(self) -> list[str]:
        return list(self.rows[0].correct)

    @functools.cached_property
    def p_values(self) -> np.ndarray:
        return statistics.compare_all([row.correct["worst_case"] for row in self.rows])

    @property
    def corruption_sources(self) -> list[str]:
        results = [member.results for row in self.rows for member in row.members]
        return sorted({each["corruptions"]["source"] for each in results if "corruptions" in each})

    def vanilla_twin(self, row: Row) -> Row | None:
        def shared(row: Row) -> dict[str, Any]:
            adversarial = ("train.method", "train.trades_beta", "attack.")
            return {key: value for key, value in row.run.training_keys.items() if not key.startswith(adversarial)}

        return next((other for other in self.rows if other.method == "vanilla" and shared(other) == shared(row)), None)

    @functools.cached_property
    def correlations(self) -> dict[str, statistics.Estimate]:
        """Of the Gini index with the worst case, by the rows that it is over.

        The paper's claim is about networks trained alike, so methods are mixed only if none has enough rows.
        """
        rows = [row for row in self.rows if row.analyses]

        def over(name: str, rows: list[Row]) -> dict[str, statistics.Estimate]:
            points = [row.sparsity("gini") or 0.0 for row in rows], [row.worst_case for row in rows]
            return {f"{len(rows)} {name}": rho} if (rho := statistics.rank_correlation(*points)) else {}

        found: dict[str, statistics.Estimate] = {}
        for method in dict.fromkeys(row.method for row in rows):
            found |= over(f"{METHODS.get(method, method)} rows", [row for row in rows if row.method == method])
        return found or over("rows of mixed training methods", rows)


def compare(runs: Sequence[Run]) -> list[Comparison]:
    """The table with the most rows comes first."""
    tables: dict[str, dict[Any, Row]] = defaultdict(dict)
    repeats: Counter[Any] = Counter()
    for member in (member for run in runs for member in run.evaluations()):
        results, training_keys = member.results, member.run.training_keys
        protocol = [results[key] for key in ("dataset", "data_sha256", "suite", "suite_revision", "eps")]
        table = json.dumps(
            [protocol, training_keys["data.image_size"], training_keys["data.test_crop_fraction"]], sort_keys=True
        )
        training = json.dumps([training_keys, results["step"], member.run.facts["train_data_sha256"]], sort_keys=True)
        # A second run with the same seed is no new sample, so it gets a row of its own.
        repeats[table, training, results["seed"]] += 1
        row = tables[table].setdefault((training, repeats[table, training, results["seed"]]), Row([]))
        row.members.append(member)
    comparisons = [Comparison(_ranked(list(rows.values()))) for rows in tables.values()]
    return sorted(comparisons, key=lambda comparison: -len(comparison.rows))


def _ranked(rows: list[Row]) -> list[Row]:
    def without_seeds(row: Row) -> str:
        return ", ".join(dict.fromkeys(re.sub(r"-seed\d+$", "", member.run.name) for member in row.members))

    uses = Counter(map(without_seeds, rows))
    for row in rows:
        in_full = ", ".join(member.run.name for member in row.members)
        row.label = without_seeds(row) if uses[without_seeds(row)] == 1 else in_full
    return sorted(rows, key=lambda row: (-row.worst_case, row.label))
