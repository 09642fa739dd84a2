import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import arobust
from tests.helpers import GRAY, ZERO, TinyNet, linear

pytestmark = pytest.mark.usefixtures("one_device")


def evaluate(model, suite="pgd", eps=0.04):
    return arobust.evaluate(model, GRAY, ZERO, eps={"linf": eps}, suite=suite)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda images: linear(jnp.round(images * 255) / 255), "gradient masking"),
        (lambda images: linear(images + jnp.sqrt(images - images)), "gradient was non-finite"),
    ],
)
def test_useless_gradients_are_reported(model, message):
    assert any(message in warning for warning in evaluate(model).warnings)


@pytest.mark.parametrize("clean", [0, 1])
def test_nan_logits_are_never_robust(clean):
    def model(images):
        untouched = (images == 0.5).all(axis=(1, 2, 3))[:, None]
        return jnp.where(untouched & bool(clean), linear(images), jnp.nan)

    found = evaluate(model)
    assert (found.accuracy["clean"], found.accuracy["worst_case"]) == (clean, 0)
    assert any("logits were non-finite" in warning for warning in found.warnings)


class Noisy(nnx.Module):
    def __init__(self):
        self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))

    def __call__(self, images):
        return linear(self.dropout(images, deterministic=False))


NOISE = np.random.default_rng(0)


@pytest.mark.parametrize("model", [Noisy(), lambda images: linear(images) + 0.01 * NOISE.standard_normal(4)])
def test_a_randomised_model_is_reported(model):
    assert "randomised" in evaluate(model).warnings[0]


def test_a_function_over_a_module_in_training_mode_is_refused():
    model = TinyNet()
    with pytest.raises(arobust.UserError, match="training mode"):
        evaluate(lambda images: model(images))


def test_dependence_on_batch_mates_is_reported():
    assert "batch mates" in evaluate(lambda images: linear(images - images.mean(axis=0) + 0.5)).warnings[0]
