"""Layers that run other layers in turn."""

from collections.abc import Callable, Iterable

import jax
from flax import nnx


class Chain(nnx.List):
    """A list of layers that is itself a layer."""

    def __call__(self, x: jax.Array) -> jax.Array:
        for layer in self:
            x = layer(x)
        return x


class Stage(nnx.Module):
    """A layer that changes the map's size or width, then blocks that keep them."""

    def __init__(self, embed: Callable[[jax.Array], jax.Array], blocks: Iterable[nnx.Module]) -> None:
        self.embed = embed
        self.blocks = Chain(blocks)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.blocks(self.embed(x))
