"""Named evaluation protocols. A suite's name fixes its algorithm, except that `fast` may grow stronger."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from arobust.attacks.apgd import apgd
from arobust.attacks.fab import Fab
from arobust.attacks.projected_gradient import DenseL1Pgd, Pgd
from arobust.attacks.square import square
from arobust.attacks.threats import L1, Linf, ThreatModel
from arobust.errors import unknown
from arobust.evaluation.engine.stages import Column, Stage, likeliest, untargeted
from arobust.evaluation.suites import fast

PAPERS_STEP = 0.075  # of the radius
WEAK_L1 = (
    "this is the paper's L1 attack, and it is weak: its steps are dense, so the accuracy is far too high. "
    "For a sound figure use the suite 'fast' or 'autoattack'."
)


class Suite(NamedTuple):
    """`columns(threat, classes)` gives the columns for one norm."""

    columns: Callable[[ThreatModel, int], list[Column]]
    revision: int = 1

    def columns_for(self, threats: Sequence[ThreatModel], classes: int) -> list[Column]:
        """Returns the columns of every threat model, in order."""
        return [column for threat in threats for column in self.columns(threat, classes)]


def _pgd(threat: ThreatModel, classes: int) -> list[Column]:
    # A sparse step must be longer, since the projection takes much of it back.
    step_size = (0.25 if isinstance(threat, L1) else PAPERS_STEP) * threat.eps
    return [Column("pgd", threat, (Stage("pgd", Pgd(threat, 20, step_size)),))]


def _autoattack(threat: ThreatModel, classes: int) -> list[Column]:
    restarts, targets = (5, 5) if isinstance(threat, L1) else (1, 9)
    stages = (
        Stage("apgd-ce", apgd(threat, 100), untargeted(restarts)),
        Stage("apgd-t", apgd(threat, 100), likeliest(targets)),
        Stage("fab-t", Fab(threat, 100), likeliest(9)),
        Stage("square", square(threat, 5000)),
    )
    few = f"the DLR loss needs 4 classes and the model has {classes}, so targeted APGD used the margin loss instead."
    return [Column("autoattack", threat, stages, (few,) if classes < 4 else ())]


def _paper(threat: ThreatModel, classes: int) -> list[Column]:
    if isinstance(threat, L1):
        stage = Stage("pgd", DenseL1Pgd(threat, 20, PAPERS_STEP * threat.eps))
        return [Column("dense_pgd", threat, (stage,), (WEAK_L1,))]
    return _pgd(threat, classes) + (_autoattack(threat, classes) if isinstance(threat, Linf) else [])


SUITES = {
    "pgd": Suite(_pgd),
    "paper": Suite(_paper),
    "autoattack": Suite(_autoattack),
    "fast": Suite(fast.columns, fast.REVISION),
}


def find(name: str) -> Suite:
    if name not in SUITES:
        raise unknown("suite", name, SUITES)
    return SUITES[name]
