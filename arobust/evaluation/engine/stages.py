"""Defines the parts of a suite: a column is a sequence of stages, and a stage runs one attack."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from arobust.attacks.base import Attack
from arobust.attacks.threats import Threat
from arobust.errors import UserError
from arobust.evaluation.engine.progress import Progress
from arobust.evaluation.engine.slots import Goal
from arobust.runs.columns import ColumnInfo, Strength

MOST_TARGETS = 9


class Clean(NamedTuple):
    """Holds the model's answers on the clean images."""

    labels: np.ndarray  # by example, the true class
    correct: np.ndarray  # by example, whether the model gave that class
    target_classes: np.ndarray  # by (rank, example), the likeliest wrong classes, at most `MOST_TARGETS` of them
    margins: np.ndarray  # by (rank, example), each target class's logit minus the label's
    is_targeted: bool = False  # whether the one target class is the only one that counts as a success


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

    Under the goal "smallest" it runs on the broken ones too.
    """

    name: str  # The stage's key in the progress. It also seeds the trials, so renaming a stage changes its randomness.
    attack: Attack  # the attack to run
    choose_targets: TargetRule = untargeted()  # says which trials each example gets
    title: str = ""  # says in the log what it does, if its name does not
    goal: Goal = "first_success"  # which point each trial is after


@dataclasses.dataclass(frozen=True)
class Column:
    """A column gives one reported accuracy: the share of examples that survive all of its stages."""

    attack: str  # the name of the attack or ensemble, such as "pgd"
    threat: Threat  # the threat and its radius
    stages: tuple[Stage, ...]  # The attacks to run, in order. Their names must differ.
    title: str = ""  # what tables call the attack, if not by its name
    strength: Strength = "upper_bound"  # how far the accuracy can be trusted; see `ColumnInfo`
    notes: tuple[str, ...] = ()  # warnings that are shown wherever the accuracy is

    def __post_init__(self) -> None:
        refuse_repeats([stage.name for stage in self.stages], f"stages of the column {self.name}")

    @property
    def name(self) -> str:
        """The column's key in results and file names, such as "pgd_linf"."""
        return f"{self.attack}_{self.threat.name}"

    @property
    def is_nearest(self) -> bool:
        """Whether it finds each example's nearest adversarial image, at whatever radius."""
        return any(stage.goal == "smallest" for stage in self.stages)

    @property
    def info(self) -> ColumnInfo:
        return ColumnInfo(self.attack, self.threat.name, self.title or self.attack, self.strength, self.is_nearest)


def refuse_repeats(names: Sequence[str], what: str) -> None:
    """Raises if a name occurs twice. Progress is recorded by name, so the second would pass for finished."""
    for name in names:
        if names.count(name) > 1:
            raise UserError(f"Two {what} are named {name!r}. Give each a name of its own.")
