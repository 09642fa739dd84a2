"""The `autoattack` suite runs the standard version of AutoAttack (Croce and Hein, 2020; in L1, 2021)."""

from arobust.attacks.apgd import apgd
from arobust.attacks.fab import Fab
from arobust.attacks.square import square
from arobust.attacks.threats import CONVEX_BALLS, L1, Threat, require_norm
from arobust.evaluation.engine.stages import Column, Stage, likeliest, untargeted

MEMBERS = {"apgd-ce": "APGD-CE", "apgd-t": "APGD-T", "fab-t": "FAB-T", "square": "Square"}  # with their titles


def stages(threat: Threat) -> tuple[Stage, ...]:
    """Returns AutoAttack's four attacks, in the order in which they run."""
    require_norm(threat, CONVEX_BALLS, "AutoAttack")
    restarts, targets = (5, 5) if isinstance(threat, L1) else (1, 9)
    return (
        Stage("apgd-ce", apgd(threat, 100), untargeted(restarts), "APGD, 100 steps"),
        Stage("apgd-t", apgd(threat, 100), likeliest(targets), "targeted APGD, 100 steps"),
        Stage("fab-t", Fab(threat, 100), likeliest(9), "targeted FAB, 100 steps"),
        Stage("square", square(threat, 5000), title="Square, 5,000 queries"),
    )


def columns(threat: Threat, classes: int) -> list[Column]:
    """Returns the column `autoattack_<norm>`."""
    return [Column("autoattack", threat, stages(threat), "AutoAttack", "standard", _notes(classes))]


def member_columns(name: str, threat: Threat, classes: int) -> list[Column]:
    """Returns the column of one of `MEMBERS` alone, with the very trials that it has in AutoAttack."""
    own = tuple(stage for stage in stages(threat) if stage.name == name)
    return [Column(name, threat, own, MEMBERS[name], notes=_notes(classes) * (name == "apgd-t"))]


def _notes(classes: int) -> tuple[str, ...]:
    few = f"the DLR loss needs 4 classes and the model has {classes}, so targeted APGD used the margin loss instead."
    return (few,) * (classes < 4)
