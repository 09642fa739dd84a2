"""An attack or suite that has no rule for a norm must refuse it, and not borrow another norm's rule."""

import jax.numpy as jnp
import pytest

from arobust import UserError
from arobust.attacks.apgd import Apgd, L1Apgd, apgd
from arobust.attacks.fab import Fab, step_to_plane
from arobust.attacks.projected_gradient import DenseL1Pgd, TradesPgd
from arobust.attacks.square import MassSquare, Square, square
from arobust.attacks.threats import L1, L2, Linf
from arobust.evaluation import suites


class L3(L2):
    """A fourth norm, written as a newcomer would: by changing the nearest one."""

    name = "l3"

    def norm(self, delta):
        return jnp.cbrt((jnp.abs(delta) ** 3).sum())


BUILDERS = {
    "apgd": lambda threat: apgd(threat, 10),
    "fab": lambda threat: Fab(threat, 10),
    "fab's step": lambda threat: step_to_plane(threat, jnp.zeros((1, 1, 1)), jnp.ones((1, 1, 1)), jnp.float32(1)),
    "square": lambda threat: square(threat, 10),
    "dense pgd": lambda threat: DenseL1Pgd(threat, 10, 0.1),
    "trades": lambda threat: TradesPgd(threat, 10, 0.1),
    **{f"suite {name}": lambda threat, suite=suite: suite.columns(threat, 10) for name, suite in suites.SUITES.items()},
}


@pytest.mark.parametrize("name", BUILDERS)
def test_a_fourth_norm_is_refused(name):
    with pytest.raises(UserError, match=r"no rule for the norm 'l3', only for: .*l1"):
        BUILDERS[name](L3(0.1))


@pytest.mark.parametrize(("kind", "threat"), [(Apgd, L1), (L1Apgd, L2), (Square, L2), (MassSquare, Linf)])
def test_one_norms_variant_refuses_another_norm(kind, threat):
    with pytest.raises(UserError, match=f"{kind.__name__} has no rule for the norm '{threat.name}'"):
        kind(threat(0.1), 10)
