"""The `pgd` suite runs 20 steps of PGD from one random start.

PGD alone misses adversarial images that stronger attacks find, so its accuracy is an upper bound on the robust one.
"""

from arobust.attacks.projected_gradient import Pgd
from arobust.attacks.threats import ThreatModel, require_norm
from arobust.evaluation.engine.stages import Column, Stage

STEPS = 20
# Each step's size as a share of the radius. Those of Linf and L2 are the paper's. L1's sparse step must be longer,
# since the projection takes much of it back.
RELATIVE_STEP_SIZES = {"linf": 0.075, "l2": 0.075, "l1": 0.25}


def columns(threat: ThreatModel, classes: int) -> list[Column]:
    """Returns the column `pgd_<norm>`."""
    require_norm(threat, RELATIVE_STEP_SIZES, "The suite 'pgd'")
    attack = Pgd(threat, STEPS, RELATIVE_STEP_SIZES[threat.name] * threat.eps)
    return [Column("pgd", threat, (Stage("pgd", attack, title=f"PGD, {STEPS} steps"),), f"PGD-{STEPS}")]
