"""Defines the layers that run other layers one after another."""

from collections.abc import Callable, Iterable

import jax
from flax import nnx


class Chain(nnx.List):
    """Applies a list of layers in order, and is itself a layer."""

    def __call__(self, x: jax.Array) -> jax.Array:
        for layer in self:
            x = layer(x)
        return x


class Level(nnx.Module):
    """Holds a network's layers at one resolution: `embed` sets the feature map's size and width, `blocks` keep them."""

    def __init__(self, embed: Callable[[jax.Array], jax.Array], blocks: Iterable[nnx.Module]) -> None:
        self.embed = embed
        self.blocks = Chain(blocks)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.blocks(self.embed(x))
