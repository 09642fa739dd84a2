"""What a suite is made of."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from arobust.attacks.base import Attack
from arobust.attacks.threats import ThreatModel
from arobust.errors import UserError
from arobust.evaluation.engine.ledger import Ledger

MOST_TARGETS = 9


class Clean(NamedTuple):
    """The model's answers on the clean images."""

    labels: np.ndarray
    correct: np.ndarray
    rivals: np.ndarray  # (rank, example): the likeliest wrong classes, at most MOST_TARGETS of them
    leads: np.ndarray  # (rank, example): their logits minus the label's


# Gives a table of trials: the target class of each (variant, example), or SKIP. The label as target means none.
# The ledger holds the earlier stages.
TargetRule = Callable[[Clean, Ledger], np.ndarray]


def untargeted(restarts: int = 1) -> TargetRule:
    return lambda clean, ledger: np.tile(clean.labels, (restarts, 1))


def likeliest(targets: int) -> TargetRule:
    return lambda clean, ledger: clean.rivals[:targets]


class Stage(NamedTuple):
    """An attack, run on the examples that earlier stages left standing. Its name keys its randomness."""

    name: str
    attack: Attack
    choose_targets: TargetRule = untargeted()


@dataclasses.dataclass(frozen=True)
class Column:
    """One reported accuracy: the share of examples that survive all of its stages.

    Attributes:
        attack: The name of the attack or ensemble, such as "pgd".
        threat: The norm and radius.
        stages: The attacks to run, in order. Their names must differ.
        notes: Warnings that are shown wherever the accuracy is.
    """

    attack: str
    threat: ThreatModel
    stages: tuple[Stage, ...]
    notes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        refuse_repeats([stage.name for stage in self.stages], f"stages of the column {self.name}")

    @property
    def name(self) -> str:
        """The column's key in results and file names, such as "pgd_linf"."""
        return f"{self.attack}_{self.threat.name}"


def refuse_repeats(names: Sequence[str], what: str) -> None:
    """Raises if a name occurs twice. Progress is recorded by name, so the second would pass for finished."""
    for name in names:
        if names.count(name) > 1:
            raise UserError(f"Two {what} are named {name!r}. Give each a name of its own.")
