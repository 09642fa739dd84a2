import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from arobust.evaluation.stored.output_fingerprint import Signer
from tests.commands.helpers import class_means, digits

IMAGES = digits("test")[0][:24]


class Network(nnx.Module):
    def __init__(self, before=lambda x: x, after=lambda logits: logits):
        self.before, self.after = before, after

    def __call__(self, images):
        return self.after(self.before(images).reshape(len(images), -1) @ class_means().T - 20)


def through(x, forward):
    return x + jax.lax.stop_gradient(forward - x)


@pytest.fixture(scope="module")
def signature():
    return Signer(Network()).sign(IMAGES, with_gradients=True)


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
def test_a_signature_allows_for_rounding_and_nothing_else(signature, changed, is_same):
    assert Signer(changed).matches(signature) == is_same


def test_a_network_without_gradients_has_a_signature_for_its_clean_accuracy():
    def in_numpy(images):
        return jax.pure_callback(np.sqrt, jax.ShapeDtypeStruct(images.shape, images.dtype), images)

    signature = Signer(Network(in_numpy)).sign(IMAGES, with_gradients=False)
    assert Signer(Network(jnp.sqrt)).matches(signature) and not Signer(Network()).matches(signature)
