"""Named evaluation protocols. A suite's name fixes its algorithm: a stronger one gets a new name."""

from collections.abc import Callable
from typing import NamedTuple

from arobust.attacks.base import Attack
from arobust.attacks.projected import Pgd
from arobust.attacks.threats import L1, ThreatModel
from arobust.errors import unknown


class Stage(NamedTuple):
    """An attack, run on every example that earlier stages left standing. Its name keys its randomness."""

    name: str
    attack: Attack
    restarts: int = 1


class Column(NamedTuple):
    """One reported accuracy: the share of examples that survive all of its stages."""

    name: str
    threat: ThreatModel
    stages: tuple[Stage, ...]


class Suite(NamedTuple):
    """`columns(threat, classes)` gives the columns for one norm."""

    columns: Callable[[ThreatModel, int], list[Column]]
    revision: int = 1


def _pgd(threat: ThreatModel, classes: int) -> list[Column]:
    # The paper's step size. A sparse step must be longer, since the projection takes much of it back.
    relative_step = 0.25 if isinstance(threat, L1) else 0.075
    return [Column(f"pgd_{threat.name}", threat, (Stage("pgd", Pgd(threat, 20, relative_step * threat.eps)),))]


SUITES = {"pgd": Suite(_pgd)}


def find(name: str) -> Suite:
    if name not in SUITES:
        raise unknown("suite", name, SUITES)
    return SUITES[name]
