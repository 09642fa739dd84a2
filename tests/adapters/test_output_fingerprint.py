import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import arobust
from arobust.adapters import output_fingerprint
from arobust.adapters.kinds import adapt
from tests.commands.helpers import class_means, digits

IMAGES = digits("test")[0][:24]


class Network(nnx.Module):
    def __init__(self, before=lambda x: x, after=lambda logits: logits):
        self.before, self.after = before, after

    def __call__(self, images):
        return self.after(self.before(images).reshape(len(images), -1) @ class_means().T - 20)


def adapted(model):
    return adapt(model, (4, 8, 8, 3))


def through(x, forward):
    return x + jax.lax.stop_gradient(forward - x)


@pytest.fixture(scope="module")
def fingerprint():
    return output_fingerprint.take(adapted(Network()), IMAGES, True)


@pytest.mark.parametrize(
    ("changed", "is_same"),
    [
        (Network(lambda x: (3 * x + 1 - 1) / 3), True),
        (Network(after=lambda logits: logits * (1 + 2e-5)), True),
        (Network(lambda x: jnp.round(255 * x) / 255), False),
        (
            Network(lambda x: through(x, jnp.round(255 * x) / 255)),
            False,
        ),  # the same gradient, and on clean images logits
        (Network(lambda x: through(-x, x)), False),  # the same logits
        (Network(lambda x: jnp.clip(x, 0.02, 1)), False),
        (Network(after=lambda logits: logits.at[:, 3].set(-jnp.inf)), False),
    ],
)
def test_a_fingerprint_allows_for_rounding_and_nothing_else(fingerprint, changed, is_same):
    assert fingerprint.matches(adapted(changed)) == is_same


def test_a_network_without_gradients_has_a_fingerprint_for_its_clean_accuracy():
    def in_numpy(images):
        return jax.pure_callback(np.sqrt, jax.ShapeDtypeStruct(images.shape, images.dtype), images)

    fingerprint = output_fingerprint.take(adapted(Network(in_numpy)), IMAGES, False)
    assert fingerprint.matches(adapted(Network(jnp.sqrt))) and not fingerprint.matches(adapted(Network()))


@pytest.mark.parametrize("name", ["small_cnn", pytest.param("small_vit", marks=pytest.mark.slow)])
def test_an_architecture_is_the_same_for_every_seed_and_shows_an_edit(name):
    def architecture(seed, edit=lambda images: images):
        zoo_network = arobust.create_model(name, num_classes=10, image_size=8, seed=seed)
        return output_fingerprint.of_architecture(adapted(nnx.Sequential(edit, zoo_network)), True)

    (logits, gradients), other_seed, edited = architecture(0), architecture(1), architecture(0, jnp.tanh)
    assert (logits, gradients) == other_seed
    assert not output_fingerprint.agree([logits], [edited[0]], 1e-3)


class Shuffling(nnx.Module):
    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        self.order, self.mask, self.gain = map(nnx.Variable, (rng.permutation(192), rng.random(192) > 0.5, 2.0))

    def __call__(self, images):
        return (images.reshape(len(images), -1)[:, self.order[...]] * self.mask[...] * self.gain.get_value())[:, :10]


def test_an_architecture_ignores_buffers_that_the_seed_has_drawn():
    first, second = (output_fingerprint.of_architecture(adapted(Shuffling(seed)), False) for seed in (0, 1))
    assert first == second and min(first[0]) > 0
