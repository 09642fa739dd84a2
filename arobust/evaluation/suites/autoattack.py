"""The `autoattack` suite runs the standard version of AutoAttack (Croce and Hein, 2020; in L1, 2021)."""

from typing import NamedTuple

from arobust.attacks.apgd import apgd
from arobust.attacks.fab import Fab
from arobust.attacks.square import square
from arobust.attacks.threats import ThreatModel, require_norm
from arobust.evaluation.engine.stages import Column, Stage, likeliest, untargeted


class _Budget(NamedTuple):
    restarts: int  # of APGD on the cross-entropy
    targets: int  # of targeted APGD


_BUDGETS = {
    "linf": _Budget(restarts=1, targets=9),
    "l2": _Budget(restarts=1, targets=9),
    "l1": _Budget(restarts=5, targets=5),
}


def stages(threat: ThreatModel) -> tuple[Stage, ...]:
    """Returns AutoAttack's four attacks, in the order in which they run."""
    require_norm(threat, _BUDGETS, "The suite 'autoattack'")
    budget = _BUDGETS[threat.name]
    return (
        Stage("apgd-ce", apgd(threat, 100), untargeted(budget.restarts), "APGD, 100 steps"),
        Stage("apgd-t", apgd(threat, 100), likeliest(budget.targets), "targeted APGD, 100 steps"),
        Stage("fab-t", Fab(threat, 100), likeliest(9), "targeted FAB, 100 steps"),
        Stage("square", square(threat, 5000), title="Square, 5,000 queries"),
    )


def columns(threat: ThreatModel, classes: int) -> list[Column]:
    """Returns the column `autoattack_<norm>`, with a note if the model has too few classes for the DLR loss."""
    few = f"the DLR loss needs 4 classes and the model has {classes}, so targeted APGD used the margin loss instead."
    return [Column("autoattack", threat, stages(threat), "AutoAttack", "standard", (few,) if classes < 4 else ())]
