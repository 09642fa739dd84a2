"""Saves memory by computing a network's blocks again in the backward pass (gradient checkpointing)."""

import functools
from typing import Any

from flax import nnx

from arobust.models.layers.containers import Chain


def rematerialize_blocks(model: nnx.Module) -> int:
    """Makes each block of `model` keep only its input for the backward pass, and returns the number of blocks.

    Blocks are the modules in a `Chain` that is named `blocks`, or that is an item of `stages`. In a network with
    neither, they are the modules in its outermost chains. The result is 0 only if no chain holds a module.
    """
    chains = {path: module for path, module in nnx.iter_modules(model) if isinstance(module, Chain)}
    named = [path for path in chains if path[-1:] == ("blocks",) or path[-2:-1] == ("stages",)]
    outermost = [path for path in chains if not any(path[:depth] in chains for depth in range(len(path)))]
    blocks = [layer for path in named or outermost for layer in chains[path] if _is_block(layer)]
    for block in blocks:
        # The block itself changes, and not its chain, because a network may call its blocks one by one, as CPVT does.
        # A wrapper around the block would change its parameter paths.
        object.__setattr__(block, "__class__", _rematerializing(block.__class__))
    return len(blocks)


def _is_block(layer: object) -> bool:
    return isinstance(layer, nnx.Module) and callable(layer)


@functools.cache
def _rematerializing(original: Any) -> type:
    """Returns a subclass of `original` whose calls run under `nnx.remat`."""
    if getattr(original, "_rematerializes", False):
        return original

    def call(self: nnx.Module, x: Any, *arguments: Any, **options: Any) -> Any:
        return nnx.remat(lambda block, x: original.__call__(block, x, *arguments, **options))(self, x)

    # It keeps the original's name, by which the weight analysis tells attention from MLPs.
    namespace = {"__call__": call, "__module__": original.__module__, "_rematerializes": True}
    return type(original.__name__, (original,), namespace)
