import itertools

import jax

from arobust.attacks.apgd import apgd
from arobust.attacks.fab import Fab
from arobust.attacks.gradient_check import gradient_check
from arobust.attacks.projected_gradient import DenseL1Pgd, Pgd, TradesPgd
from arobust.attacks.square import square
from arobust.attacks.threats import CONVEX_BALLS, THREATS


def every_attack(eps, steps):
    for threat in (kind(eps) for kind in map(THREATS.get, CONVEX_BALLS)):
        yield from (kind(threat, steps, eps / 4) for kind in (Pgd, TradesPgd))
        yield from (build(threat, steps) for build in (apgd, Fab, square))
        yield gradient_check(threat)
    yield DenseL1Pgd(THREATS["l1"](eps), steps, eps / 4)


def test_no_two_attacks_or_norms_can_share_a_compiled_program():
    structures = [jax.tree.structure(attack) for attack in every_attack(0.1, 10)]
    assert not any(first == second for first, second in itertools.combinations(structures, 2))
    assert structures == [jax.tree.structure(attack) for attack in every_attack(0.2, 20)]
