"""What a suite is made of."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from arobust.attacks.base import Attack
from arobust.attacks.threats import ThreatModel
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


class Column(NamedTuple):
    """One reported accuracy: the share of examples that survive all of its stages. `notes` go wherever it does."""

    name: str
    threat: ThreatModel
    stages: tuple[Stage, ...]
    notes: tuple[str, ...] = ()
