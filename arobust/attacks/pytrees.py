"""Frozen dataclasses whose fields `jit` traces."""

import dataclasses
from typing import Any, TypeVar, dataclass_transform

import jax

T = TypeVar("T")


@dataclass_transform(frozen_default=True)
def pytree(cls: type[T]) -> type[T]:
    """The class itself is part of the structure, and so of the key under which `jit` keeps a program.

    With `jax.tree_util.register_dataclass`, two classes with the same fields have equal structures (jax 0.10). When
    their hashes happen to meet, an L1 attack silently runs the program that was compiled for L2.
    """
    made: Any = dataclasses.dataclass(frozen=True)(cls)
    names = [field.name for field in dataclasses.fields(made)]
    jax.tree_util.register_pytree_node(
        made, lambda self: ([getattr(self, name) for name in names], made), lambda kind, values: kind(*values)
    )
    return made
