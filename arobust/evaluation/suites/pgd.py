"""The `pgd` suite runs 20 steps of PGD from one random start.

PGD alone misses adversarial images that stronger attacks find, so its accuracy is an upper bound on the robust one.
"""

from arobust.attacks.projected_gradient import Pgd
from arobust.attacks.threats import CONVEX_BALLS, L1, Threat, require_norm
from arobust.evaluation.engine.stages import Column, Stage

STEPS = 20
# Each step's size as a share of the radius. Those of Linf and L2 are the paper's. L1's sparse step must be longer,
# since the projection takes much of it back.
DENSE_STEP, SPARSE_STEP = 0.075, 0.25


def columns(threat: Threat, classes: int) -> list[Column]:
    """Returns the column `pgd_<norm>`."""
    require_norm(threat, CONVEX_BALLS, "The suite 'pgd'")
    attack = Pgd(threat, STEPS, (SPARSE_STEP if isinstance(threat, L1) else DENSE_STEP) * threat.eps)
    return [Column("pgd", threat, (Stage("pgd", attack, title=f"PGD, {STEPS} steps"),), f"PGD-{STEPS}")]
