"""Layers that run other layers in turn."""

from collections.abc import Callable, Iterable

import jax
from flax import nnx


class Chain(nnx.List):
    """A list of layers that is itself a layer."""

    rematerializes: bool = False

    def __call__(self, x: jax.Array) -> jax.Array:
        for layer in self:
            x = nnx.remat(_call)(layer, x) if self.rematerializes and isinstance(layer, nnx.Module) else layer(x)
        return x


def _call(layer: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    return layer(x)


def rematerialize_blocks(model: nnx.Module) -> int:
    """Makes each block keep only its input for the backward pass, and compute the rest again. Counts the blocks.

    Blocks are the members of a Chain that is named `blocks`, or that is one of `stages`.
    """
    chains = [
        module
        for path, module in nnx.iter_modules(model)
        if isinstance(module, Chain) and (path[-1:] == ("blocks",) or path[-2:-1] == ("stages",))
    ]
    for chain in chains:
        chain.rematerializes = True
    return sum(map(len, chains))


class Level(nnx.Module):
    """A layer that changes the map's size or width, then blocks that keep them."""

    def __init__(self, embed: Callable[[jax.Array], jax.Array], blocks: Iterable[nnx.Module]) -> None:
        self.embed = embed
        self.blocks = Chain(blocks)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.blocks(self.embed(x))
