"""The PGD that `fast` runs in L1, and its noise."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from arobust.attacks import noise
from arobust.attacks.annealed import AnnealedPgd
from arobust.attacks.base import Trial, example_keys, run_steps
from arobust.attacks.threats import L1


def test_noise_is_uniform_and_unrelated_between_keys_draws_and_neighbours():
    rows = np.array([noise.uniform(jax.random.PRNGKey(key), draw, (4001,)) for key in (0, 7) for draw in (0, 1)])
    assert stats.kstest(rows.ravel(), "uniform", (-1, 2)).pvalue > 0.01
    assert np.abs(np.corrcoef([*rows[:, 1:], rows[0, :-1]]) - np.eye(5)).max() < 0.06  # four standard errors


def test_thirty_steps_come_near_a_linear_models_worst_case_in_l1_when_the_box_binds():
    rng = np.random.default_rng(0)
    weights, images = rng.standard_normal((8, 8, 3), np.float32), np.float32(rng.random((8, 8, 8, 3)) < 0.5)

    def model(points):
        return ((points - images) * weights).sum((1, 2, 3))[:, None] * jnp.array([0, 1])

    trials = Trial(images, np.zeros(8, int), np.ones(8, int), example_keys(jax.random.PRNGKey(0), np.arange(8)))
    points = jax.jit(run_steps, static_argnums=0)(model, AnnealedPgd(L1(4.0), 30), trials)
    best = np.sort((weights * (1 - 2 * images)).reshape(8, -1))[:, -4:].sum(1)
    assert np.asarray(model(points)[:, 1]) == pytest.approx(best, rel=0.03)
