"""Implements a five-layer CNN for quick runs. It is not one of the paper's networks."""

import jax
from flax import nnx

from arobust.models import layers


class SmallCnn(nnx.Module):
    def __init__(self, *, num_classes: int, image_size: int, rngs: nnx.Rngs) -> None:
        self.convs = layers.Chain(
            layers.ConvNorm(inputs, outputs, 3, stride=stride, activation=layers.relu, rngs=rngs)
            for inputs, outputs, stride in ((3, 16, 1), (16, 32, 2), (32, 64, 2))
        )
        side = -(-image_size // 4)
        self.hidden = layers.Dense(side * side * 64, 128, rngs=rngs)
        self.head = layers.Dense(128, num_classes, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.head(layers.relu(self.hidden(self.convs(x).reshape(len(x), -1))))
