"""Provides `@pytree`, which lets attacks and threat models be arguments of `jit`."""

import dataclasses
from typing import Any, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp

T = TypeVar("T")


@dataclass_transform(frozen_default=True)
def pytree(cls: type[T]) -> type[T]:
    """Makes `cls` a frozen dataclass whose fields `jit` traces, and for which `jit` compiles programs of its own.

    With `jax.tree_util.register_dataclass`, two classes with the same fields have equal structures (jax 0.10), so an
    L1 attack could silently run the program that was compiled for L2. Here the class is part of the structure.
    """
    made: Any = dataclasses.dataclass(frozen=True)(cls)
    names = [field.name for field in dataclasses.fields(made)]

    def flatten(self: Any) -> tuple[list[Any], Any]:
        values = {name: getattr(self, name) for name in names}
        # Text and functions cannot be traced, so they are part of the structure.
        static = tuple((name, value) for name, value in values.items() if isinstance(value, str) or callable(value))
        return [value for name, value in values.items() if name not in dict(static)], (made, static)

    def unflatten(structure: Any, traced: Any) -> Any:
        # Without the constructor, whose checks would fail on the placeholders that JAX passes.
        rebuilt, static = object.__new__(made), dict(structure[1])
        vars(rebuilt).update(zip((name for name in names if name not in static), traced, strict=True), **static)
        return rebuilt

    jax.tree_util.register_pytree_node(made, flatten, unflatten)
    return made


def shapes_and_dtypes(tree: Any) -> Any:
    """Returns the tree with (shape, dtype) for each leaf, to check that an update has kept a state's form."""
    return jax.tree.map(lambda leaf: (jnp.shape(leaf), jnp.result_type(leaf)), tree)


def in_32_bits(tree: T) -> T:
    """Casts an attack's numbers to float32 and int32, as JAX itself does unless `jax_enable_x64` is set."""

    def cast(leaf: Any) -> jax.Array:
        leaf = jnp.asarray(leaf)
        return leaf.astype({"float64": jnp.float32, "int64": jnp.int32}.get(leaf.dtype.name, leaf.dtype))

    return jax.tree.map(cast, tree)
