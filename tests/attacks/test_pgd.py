import jax
import jax.numpy as jnp
import numpy as np
import pytest

import arobust
from arobust.adapters import modules
from tests.helpers import GRAY, ZERO, Linear, TinyNet, W, assert_feasible, linear, random_linear
from tests.rotation import in_rotation

KEY = jax.random.key(0)
NORMS = ["linf", *(pytest.param(norm, marks=pytest.mark.slow) for norm in ("l2", "l1"))]


def pgd(model, images=GRAY, labels=ZERO, *, norm="linf", eps=0.1, steps=30, step_size=None, key=KEY):
    step_size = eps / 2 if step_size is None else step_size
    return arobust.attacks.pgd(model, images, labels, norm=norm, eps=eps, steps=steps, step_size=step_size, key=key)


@pytest.mark.parametrize(
    ("norm", "dual_norm"), [("linf", 7), pytest.param("l2", 15**0.5, marks=pytest.mark.slow), ("l1", 3)]
)
def test_reaches_the_worst_case_of_a_linear_model(norm, dual_norm):
    found = pgd(linear, norm=norm)
    assert_feasible(found, GRAY, norm, 0.1)
    assert linear(found)[0, 0] == pytest.approx(0.35 - 0.1 * dual_norm, abs=1e-4)


@pytest.mark.parametrize("norm", in_rotation(("linf", "l2", "l1"), 1))
def test_radius_and_steps_may_be_traced(norm):
    model, images, labels, _ = random_linear()
    traced = jax.jit(lambda x, y, eps, steps: pgd(model, x, y, norm=norm, eps=eps, steps=steps))
    np.testing.assert_allclose(
        traced(images, labels, 0.2, 3), pgd(model, images, labels, norm=norm, eps=0.2, steps=3), atol=1e-6
    )
    np.testing.assert_array_equal(traced(images, labels, 0.0, 3), images)


@pytest.mark.slow
def test_a_model_in_training_mode_is_attacked_frozen_and_left_unchanged():
    model, images = TinyNet(), np.random.default_rng(0).random((4, 8, 8, 3), np.float32)
    before, labels = modules.fingerprint(model), np.arange(4)
    found = pgd(model, images, labels)
    assert modules.fingerprint(model) == before
    assert not model.dropout.deterministic
    np.testing.assert_allclose(pgd(model, images[:2], labels[:2]), found[:2], atol=1e-6)


def test_labels_may_be_a_column():
    np.testing.assert_array_equal(pgd(linear, labels=ZERO[:, None] + 1), pgd(linear, labels=ZERO + 1))


def test_classes_that_are_ruled_out_do_not_stop_the_attack():
    np.testing.assert_array_equal(pgd(Linear(others=(0, -np.inf, -np.inf)))[0][W > 0], np.float32(0.6))
    assert np.isfinite(pgd(Linear(others=[-np.inf] * 3))).all()


@pytest.mark.slow
def test_a_function_is_attacked_as_it_is_now():
    sign = [1.0]

    def model(images):
        return linear(0.5 + sign[0] * (images - 0.5))

    first = pgd(model)
    sign[0] = -1.0
    assert (first[0, 1, 2, 0], pgd(model)[0, 1, 2, 0]) == pytest.approx((0.6, 0.4))


@pytest.mark.slow
def test_the_iterate_stays_float32_with_a_bfloat16_model():
    def model(images):
        return linear(images.astype(jnp.bfloat16)).astype(jnp.bfloat16)

    start, moved = (pgd(model, GRAY + 0.25, eps=0.2, steps=steps, step_size=0.4 / 255) for steps in (0, 1))
    assert moved.dtype == jnp.float32
    assert (moved - start)[0, 1, 2, 0] == pytest.approx(0.4 / 255, abs=1e-7)


@pytest.mark.parametrize("norm", NORMS)
def test_a_non_finite_gradient_is_not_absorbed(norm):
    assert np.isnan(pgd(lambda images: linear(images + jnp.sqrt(images - images)), norm=norm)).all()


@pytest.mark.slow
def test_works_inside_a_parameter_gradient():
    def loss(scale):
        def model(images):
            return scale * linear(images)

        return model(pgd(model))[0, 0]

    assert jax.grad(loss)(1.0) == pytest.approx(-0.35, abs=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"images": GRAY * 255}, r"\[0, 1\]"),
        ({"labels": ZERO + 4}, "4 classes"),
        ({"eps": 8}, "8/255"),
        ({"norm": "l3"}, "l3"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises(arobust.UserError, match=message):
        pgd(linear, **arguments)
