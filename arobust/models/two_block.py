"""Implements the model of the paper's Theorem 1: f(x) = W relu(A x), with the attention block A taken as linear."""

import jax
from flax import nnx

from arobust.models import layers


class TwoBlock(nnx.Module):
    """Applies two dense layers without biases: `attention` is the theorem's A, and `head` is its W."""

    def __init__(self, *, num_classes: int, image_size: int, width: int = 128, rngs: nnx.Rngs) -> None:
        self.attention = layers.Dense(3 * image_size**2, width, bias=False, rngs=rngs)
        self.head = layers.Dense(width, num_classes, bias=False, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.head(jax.nn.relu(self.attention(x.reshape(len(x), -1))))
