import jax
import jax.numpy as jnp
import numpy as np
import pytest

from arobust.attacks import training_apgd
from arobust.attacks.base import Trial, example_keys
from arobust.attacks.threats import THREATS
from tests.helpers import GRAY, ZERO, assert_feasible, linear


def attack(model, images, norm, eps, steps, target=ZERO):
    trials = Trial(images, ZERO, target, example_keys(jax.random.key(0), jnp.arange(1)))
    return jax.jit(training_apgd.strongest, static_argnums=0)(
        model, training_apgd.for_threat(THREATS[norm](eps), steps), trials
    )


@pytest.mark.parametrize(("centre", "expected"), [(0.54, 0.5), (0.56, 0.6)])
def test_it_returns_the_visit_of_highest_loss_the_start_included(centre, expected):
    visits = []

    def model(images):
        jax.debug.callback(lambda pixel: visits.append(float(pixel)), images.sum(), ordered=True)
        return jnp.stack([100 * (images.sum(axis=(1, 2, 3)) - centre) ** 2 + 1, jnp.zeros(1)], axis=-1)

    found = attack(model, np.full((1, 1, 1, 1), 0.5, np.float32), "linf", 0.1, 2)
    jax.effects_barrier()
    assert found.images.item() == pytest.approx(expected) and found.survived
    assert visits == pytest.approx([0.5, 0.6, 0.475])


@pytest.mark.slow
@pytest.mark.parametrize(("norm", "eps", "gain"), [("linf", 0.04, 0.28), ("l2", 0.1, 0.15**0.5)])
def test_it_nears_the_worst_case_of_a_linear_model(norm, eps, gain):
    found = attack(linear, GRAY, norm, eps, 10)
    assert_feasible(found.images, GRAY, norm, eps)
    assert 0.35 - linear(found.images)[0, 0] == pytest.approx(gain, rel=0.01)
    assert found.survived == (gain < 0.35)


@pytest.mark.slow
def test_in_l1_it_first_moves_a_twentieth_of_the_values_and_then_fewer():
    slopes = np.random.default_rng(0).permutation(np.arange(1.0, 201)).reshape(10, 10, 2).astype(np.float32)
    images = np.full((1, 10, 10, 2), 0.5, np.float32)

    def model(images):
        return (images * slopes).mean(axis=(1, 2, 3))[:, None] * jnp.arange(2)

    first, last = (attack(model, images, "l1", 1.0, steps).images - images for steps in (1, 20))
    np.testing.assert_allclose(first, 0.1 * (slopes[None] > 190), atol=1e-6)
    np.testing.assert_allclose(last, 0.5 * (slopes[None] > 198), atol=1e-5)  # the optimum


@pytest.mark.slow
def test_a_soft_target_turns_the_attack_towards_its_lesser_class():
    found = attack(linear, GRAY, "linf", 0.04, 2, target=np.float32([[0.1, 0.9, 0, 0]]))
    assert linear(found.images)[0, 0] == pytest.approx(0.35 + 0.28)


def test_a_failed_attack_is_never_hidden_by_a_stronger_one():
    failed, strong = (training_apgd.Strongest(GRAY * x, jnp.array([y]), ZERO > 0) for x, y in ((np.nan, 1), (1, 2)))
    assert all(np.isnan(training_apgd.stronger(*pair).images).all() for pair in ((failed, strong), (strong, failed)))
