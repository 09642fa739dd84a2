"""Checks what every network must do. A new entry in the zoo's table is tested here automatically."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import arobust
from arobust.adapters import modules
from arobust.kernels.hoisting import hoisted
from arobust.models import zoo
from arobust.models.layers import plain_form
from tests.helpers import relative_error
from tests.models.expected import cases, gradient_tolerance, smallest_size

QUICK = ("small_cnn", "small_vit")


def randomised(name, size, dtype):
    """Builds a network with noise on its constant weights, since zero heads and unit variances would hide mistakes."""
    model, rng = arobust.create_model(name, num_classes=7, image_size=size, dtype=dtype), np.random.default_rng(0)
    constant = {path: w for path, w in jax.device_get(modules.get_weights(model)).items() if np.ptp(w) == 0}
    noisy = {path: w + rng.uniform(-0.1, 0.1, w.shape).astype(np.float32) for path, w in constant.items()}
    modules.set_weights(model, jax.device_put(noisy))
    return model


@jax.jit
def logits_and_gradient(classifier, images):
    """Returns the logits of all images, and the input gradient of a weighted sum of the first image's logits."""
    logits, pull_back = jax.vjp(classifier, images)
    return logits, pull_back(jnp.zeros_like(logits).at[0].set(jnp.arange(7.0) - 2))[0]


def run_hoisted(classifier, images):
    return hoisted(classifier, images)(images)


@pytest.mark.parametrize("name", cases(QUICK, always=["pvtv2_b1_cifar"]))
def test_contract(name, request):
    if name not in QUICK:
        request.getfixturevalue("room_to_compile")
    entry, size = zoo.find(name), smallest_size(name)
    images = np.random.default_rng(1).random((8 if size == 32 else 2, size, size, 3), np.float32)
    half = randomised(name, size, "bfloat16")
    model = modules.in_float32(half)

    logits, gradient = jax.device_get(logits_and_gradient(modules.as_classifier(model), images))
    assert (logits.shape, logits.dtype) == ((len(images), 7), np.float32)
    assert np.isfinite(logits).all() and np.isfinite(gradient).all()
    assert (gradient[0] != 0).mean() > 0.5
    assert (gradient[1:] == 0).all()

    # The first image alone and without fast paths: batch mates and fast paths must both make no difference.
    alone, plain_gradient = logits_and_gradient(modules.as_classifier(plain_form(model)), images[:1])
    assert relative_error(logits[:1], alone) < 1e-4
    assert relative_error(gradient[:1], plain_gradient) < gradient_tolerance(entry.family)

    # As an attack runs it, with the work on its weights done beforehand and its norms folded. That rounds otherwise,
    # and may flip a near tie in one image's max pooling, where a mistake would show in both.
    plain, in_attack = modules.as_classifier(plain_form(model)), Partial(run_hoisted, modules.as_classifier(model))
    pairs = [[logits_and_gradient(each, image[None]) for each in (in_attack, plain)] for image in images[:2]]
    errors = np.array([list(map(relative_error, *pair)) for pair in pairs])
    assert errors[:, 0].max() < 1e-4 and errors[:, 1].min() < gradient_tolerance(entry.family)

    rough = jax.jit(lambda classifier, images: classifier(images))(modules.as_classifier(half), images)
    assert rough.dtype == np.float32
    assert 0 < relative_error(rough, logits) < 0.1
