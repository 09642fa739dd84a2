"""Defines the parts of a suite: a column is a sequence of stages, and a stage runs one attack."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from arobust.attacks.base import Attack
from arobust.attacks.threats import ThreatModel
from arobust.errors import UserError
from arobust.evaluation.engine.progress import Progress
from arobust.evaluation.engine.slots import Goal
from arobust.runs.columns import ColumnInfo, Strength

MOST_TARGETS = 9


class Clean(NamedTuple):
    """Holds the model's answers on the clean images.

    Attributes:
        labels: By example, the true class.
        correct: By example, whether the model gave that class.
        target_classes: By (rank, example), the likeliest wrong classes, at most `MOST_TARGETS` of them.
        margins: By (rank, example), each target class's logit minus the label's.
    """

    labels: np.ndarray
    correct: np.ndarray
    target_classes: np.ndarray
    margins: np.ndarray


# A target rule says which trials a stage runs, given the clean answers and the earlier stages' progress. It returns
# an array by (variant, example), where a variant is a target or a restart. An entry is the trial's
# target class, or the example's label for an untargeted trial, or `progress.SKIP` for no trial.
TargetRule = Callable[[Clean, Progress], np.ndarray]


def untargeted(restarts: int = 1) -> TargetRule:
    """Returns the rule that gives every example `restarts` untargeted trials."""
    return lambda clean, progress: np.tile(clean.labels, (restarts, 1))


def likeliest(targets: int) -> TargetRule:
    """Returns the rule that aims a trial at each of an example's `targets` likeliest wrong classes."""
    return lambda clean, progress: clean.target_classes[:targets]


class Stage(NamedTuple):
    """A stage runs one attack on the examples that the column's earlier stages left unbroken.

    Attributes:
        name: The stage's key in the progress. It also seeds the trials, so renaming a stage changes its randomness.
        attack: The attack to run.
        choose_targets: Says which trials each example gets.
        title: Says in the log what it does, if its name does not.
        goal: Which point each trial is after.
    """

    name: str
    attack: Attack
    choose_targets: TargetRule = untargeted()
    title: str = ""
    goal: Goal = "first_success"


@dataclasses.dataclass(frozen=True)
class Column:
    """A column gives one reported accuracy: the share of examples that survive all of its stages.

    Attributes:
        attack: The name of the attack or ensemble, such as "pgd".
        threat: The norm and radius.
        stages: The attacks to run, in order. Their names must differ.
        title: What tables call the attack, if not by its name.
        strength: How far the accuracy can be trusted; see `ColumnInfo`.
        notes: Warnings that are shown wherever the accuracy is.
    """

    attack: str
    threat: ThreatModel
    stages: tuple[Stage, ...]
    title: str = ""
    strength: Strength = "upper_bound"
    notes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        refuse_repeats([stage.name for stage in self.stages], f"stages of the column {self.name}")

    @property
    def name(self) -> str:
        """The column's key in results and file names, such as "pgd_linf"."""
        return f"{self.attack}_{self.threat.name}"

    @property
    def info(self) -> ColumnInfo:
        return ColumnInfo(self.attack, self.threat.name, self.title or self.attack, self.strength)


def refuse_repeats(names: Sequence[str], what: str) -> None:
    """Raises if a name occurs twice. Progress is recorded by name, so the second would pass for finished."""
    for name in names:
        if names.count(name) > 1:
            raise UserError(f"Two {what} are named {name!r}. Give each a name of its own.")
