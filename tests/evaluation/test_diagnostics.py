import jax.numpy as jnp
import pytest

import arobust
from tests.helpers import GRAY, ZERO, linear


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
