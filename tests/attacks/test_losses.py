import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from arobust.attacks import losses


def test_log_odds_is_the_cross_entropy_in_other_units():
    logits, label = jnp.array([0.3, -1.0, 2.0, 0.5]), jnp.int32(2)
    entropy, expected = jax.value_and_grad(optax.softmax_cross_entropy_with_integer_labels)(logits, label)
    odds, found = jax.value_and_grad(losses.log_odds)(logits, label)
    assert jax.nn.softplus(odds) == pytest.approx(float(entropy), rel=1e-5)
    np.testing.assert_allclose(found / jnp.linalg.norm(found), expected / jnp.linalg.norm(expected), atol=1e-6)


def test_log_odds_does_not_saturate():
    np.testing.assert_array_equal(jax.grad(losses.log_odds)(jnp.array([3500.0, 0, -1e5]), 0), [-1, 1, 0])


def test_kl_puts_the_clean_distribution_first():
    clean, perturbed = jnp.log(jnp.array([0.9, 0.1])), jnp.zeros(2)
    assert losses.kl_divergence(clean, perturbed) == pytest.approx(0.3681, abs=1e-4)
    assert jnp.abs(jax.grad(losses.kl_divergence)(clean, perturbed)).min() > 0.1


def test_kl_survives_underflow():
    value, gradients = jax.value_and_grad(losses.kl_divergence, (0, 1))(jnp.array([200.0, 0, -200]), jnp.zeros(3))
    assert value == pytest.approx(np.log(3))
    assert np.isfinite(gradients).all()
