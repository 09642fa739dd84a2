"""Finds the config keys in which the rows of a grid or an ablation differ, and names the rows by them."""

import re
from collections import Counter
from collections.abc import Sequence
from numbers import Real
from typing import Any

from arobust.config import keys
from arobust.report.stored_run import StoredRun

_OWN_COLUMNS = ("model.name", "train.method")  # Every table shows these anyway.
_MOST_KEYS = 6


def find(runs: Sequence[StoredRun]) -> list[str]:
    """Returns the keys that get a column. Runs of unlike configs differ in too many, and so get only a grid's."""
    differing = [key for key in _differing(runs) if key not in _OWN_COLUMNS]
    if not set(_OWN_COLUMNS) & set(_differing(runs)) and len(differing) <= _MOST_KEYS:
        return differing
    return [key for key in differing if any(f"-{key}=" in run.name for run in runs)]


def labels(runs: Sequence[StoredRun]) -> list[str] | None:
    """Returns names such as "mixer=mlp, depth=2" for the runs of a grid, or None for runs that their user named."""
    shown = find(runs)
    if not shown or not all(any(f"-{key}=" in run.name for key in run.single_values) for run in runs):
        return None
    return [describe(run, shown, runs) for run in runs]


def run_labels(runs: Sequence[StoredRun]) -> list[str]:
    """Returns the name that a report's row has for each single run, with the seed where that tells runs apart."""
    names = labels(runs) or [without_seed(run.name) for run in runs]
    seeds = [f", seed {run.training.settings.seed}" if run.training else "" for run in runs]
    names = [name + seed * (names.count(name) > 1) for name, seed in zip(names, seeds, strict=True)]
    return [name if names.count(name) == 1 else run.name for name, run in zip(names, runs, strict=True)]


def without_seed(name: str) -> str:
    return re.sub(r"-seed\d+$", "", name)


def describe(run: StoredRun, shown: Sequence[str], among: Sequence[StoredRun]) -> str:
    """Returns the run's values of the keys `shown`, after its network and method if those differ `among` the runs."""
    own = [text(run, key) for key in _OWN_COLUMNS if len({text(other, key) for other in among}) > 1]
    return ", ".join([*own, *(f"{short}={text(run, key)}" for key, short in _short_names(shown).items())])


def _short_names(names: Sequence[str]) -> dict[str, str]:
    """Maps each key to its last word, or to itself if another key ends in the same one."""
    uses = Counter(name.rpartition(".")[2] for name in names)
    return {name: last if uses[last := name.rpartition(".")[2]] == 1 else name for name in names}


def text(run: StoredRun, key: str) -> str:
    """Returns the run's value as it is typed. An option that the run does not set is "default"."""
    return keys.spelled(run.single_values[key]) if key in run.single_values else "default"


def number(run: StoredRun, key: str) -> float | None:
    value: Any = run.single_values.get(key)
    return float(value) if isinstance(value, Real) and not isinstance(value, bool) else None


def _differing(runs: Sequence[StoredRun]) -> list[str]:
    every = dict.fromkeys(key for run in runs for key in run.single_values)
    return [key for key in every if len({text(run, key) for run in runs}) > 1]
