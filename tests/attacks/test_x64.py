"""With `jax_enable_x64`, attacks still work in float32, and draw the same random numbers."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import arobust
from arobust.attacks.pytrees import in_32_bits
from arobust.attacks.threats import CONVEX_BALLS, THREATS
from arobust.evaluation import suites
from arobust.evaluation.engine import slots
from tests.helpers import GRAY, W
from tests.rotation import in_rotation

pytestmark = pytest.mark.usefixtures("one_device")


def model(images):
    """The linear model, in the widest floats that JAX allows."""
    lead = 0.35 - ((images.astype(float) - 0.5) * W).sum(axis=(1, 2, 3))
    return lead[:, None] * jnp.array([1, 0, 0, 0]) - jnp.array([0, 0, 10, 11])


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.mark.parametrize("norm", CONVEX_BALLS)
def test_no_stage_of_any_suite_widens_its_state(norm, x64):
    """It only traces, so it can afford every attack."""
    columns = [column for suite in suites.SUITES.values() for column in suite.columns(THREATS[norm](0.1), 4)]
    attacks = {type(stage.attack): stage.attack for column in columns for stage in column.stages}
    assert len(attacks) >= 5
    for attack in map(in_32_bits, attacks.values()):
        before = slots.blank(attack, GRAY)
        after = jax.eval_shape(partial(slots.advance, "first_success"), jax.tree_util.Partial(model), attack, before)
        dtypes = [[str(leaf.dtype) for leaf in jax.tree.leaves(tree)] for tree in (before, after)]
        assert dtypes[0] == dtypes[1] and not {"float64", "int64"} & set(dtypes[0]), attack


@pytest.mark.slow
@pytest.mark.parametrize("norm", CONVEX_BALLS)
def test_pgd_takes_float64_arguments(norm, x64):
    sizes = {"eps": np.float64(0.1), "steps": 30, "step_size": np.float64(0.05)}
    found = arobust.attacks.pgd(model, GRAY.astype(float), [0], norm=norm, key=jax.random.key(0), **sizes)
    assert found.dtype == jnp.float32
    assert model(found)[0, 0] == pytest.approx(0.35 - 0.1 * {"linf": 7, "l2": 15**0.5, "l1": 3}[norm], abs=1e-4)


@pytest.mark.parametrize(("suite", "norm"), in_rotation(itertools.product(suites.SUITES, CONVEX_BALLS), 2))
def test_every_suite_breaks_the_linear_model_where_it_should(suite, norm, x64):
    # The first image survives all three radii. The second is a tenth as far from the boundary.
    images, eps = GRAY + np.array([0, 0.045])[:, None, None, None] * (W > 0), {"linf": 0.04, "l2": 0.08, "l1": 0.1}
    attacked = (lambda images, key: model(images)) if suites.is_randomised(suite) else model
    found = arobust.evaluate(attacked, images, [0, 0], eps={norm: eps[norm]}, suite=suite)
    assert all(found.correct[column].tolist() == [True, False] for column in found.adversarial)
