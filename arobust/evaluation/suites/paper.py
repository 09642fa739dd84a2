"""The `paper` suite runs the attacks behind the paper's tables, which are RobustART's.

Only Linf gets AutoAttack. L2 and L1 get PGD alone, so their accuracies are upper bounds on the robust ones.
The `paper_pgd` suite leaves AutoAttack out, which is nearly all of the cost.
"""

from arobust.attacks.projected_gradient import DenseL1Pgd
from arobust.attacks.threats import CONVEX_BALLS, L1, Linf, Threat, require_norm
from arobust.evaluation.engine.stages import Column, Stage
from arobust.evaluation.suites import autoattack, pgd

WEAK_L1 = (
    "this is the paper's L1 attack, and it is weak: its steps are dense, so the accuracy is far too high. "
    "For a reliable figure, add the suite 'fast', as in 'paper,fast'."
)


def _dense_pgd(threat: Threat, classes: int) -> list[Column]:
    attack = DenseL1Pgd(threat, pgd.STEPS, 0.075 * threat.eps)
    stage = Stage("pgd", attack, title=f"dense PGD, {pgd.STEPS} steps")
    return [Column("dense_pgd", threat, (stage,), f"Dense PGD-{pgd.STEPS} (weak)", "weak", (WEAK_L1,))]


def pgd_columns(threat: Threat, classes: int) -> list[Column]:
    """Returns `pgd_linf`, `pgd_l2` or `dense_pgd_l1`."""
    require_norm(threat, CONVEX_BALLS, "Each of the paper's attacks")
    return (_dense_pgd if isinstance(threat, L1) else pgd.columns)(threat, classes)


def columns(threat: Threat, classes: int) -> list[Column]:
    """Returns `pgd_linf` and `autoattack_linf`, or `pgd_l2`, or `dense_pgd_l1`."""
    return pgd_columns(threat, classes) + (autoattack.columns(threat, classes) if isinstance(threat, Linf) else [])
