"""Lets `jit` reuse a model's compiled programs exactly when the model still computes the same thing.

`jit` recognises a function by its identity. So it misses a change in anything that the function reads besides its
arguments: a global, a closure, a mutated attribute, a patched method. Here the model is traced again at each use,
which costs far less than compiling, and is recognised by the operations and constants that the trace recorded.

Tracing the gradient costs four times as much as tracing the logits, and shows nothing more unless the model has
derivative rules of its own. Such a rule is a new object in every trace, except inside a `jit` that JAX has traced
before. So the zoo's layers keep their rules under `jit`.
"""

import dataclasses
import functools
import hashlib
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.tree_util import Partial

_WITH_DERIVATIVE_RULES = ("custom_jvp_call", "custom_vjp_call")


class CacheKey:
    """Stands for what a classifier computes, and keeps what callers have found out about it."""

    is_self_contained: bool = True  # False if it may read a value that an outer transformation is tracing
    classes: int | None = None
    treats_images_apart: bool = False


@dataclasses.dataclass(frozen=True)
class _Computation:
    """Wraps a classifier for `jit`'s cache. Two are equal if their `cache_key`s are."""

    cache_key: CacheKey
    structure: Any = dataclasses.field(compare=False)

    def __call__(self, leaves: list[Any], images: jax.Array) -> jax.Array:
        return jax.tree.unflatten(self.structure, leaves)(images)


def as_traced_now(classifier: Partial, shape: tuple[int, ...]) -> Partial:
    """Wraps the classifier so that `jit` reuses a compiled program only if it still traces to the same operations.

    The trace covers the logits and the input gradient for a float32 batch of this shape. The classifier's leaves, such
    as an NNX module's weights, stay arguments, so new values for them cause no compilation.
    """
    leaves, structure = jax.tree.flatten(classifier)

    def logits(leaves: list[Any], images: jax.Array) -> Any:
        return jax.tree.unflatten(structure, leaves)(images)

    def logits_and_gradient(leaves: list[Any], images: jax.Array) -> Any:
        outputs, pull_back = jax.vjp(lambda images: core.jaxpr_as_fun(forward)(*leaves, images), images)
        return outputs, pull_back(outputs)

    try:
        arguments = leaves, jax.ShapeDtypeStruct(shape, jnp.float32)
        forward = jax.make_jaxpr(logits)(*arguments)
        known = _keys_of_forward(_Describer(with_rules=True).describe(forward))
        if not known:
            whole = jax.make_jaxpr(logits_and_gradient)(*arguments)
            known.append(_cache_key(_Describer(with_rules=False).describe(whole)))
        cache_key = known[0]
    except Exception:
        # The model has no gradient, or holds something that cannot be compared, such as an outer trace's value. It
        # then shares nothing, which is always safe. A real error comes up again when the model is used.
        cache_key = CacheKey()
        cache_key.is_self_contained = False
    return Partial(_Computation(cache_key, structure), leaves)


def cache_key_of(traced: Partial) -> CacheKey:
    """Returns the cache key of a classifier from `as_traced_now`."""
    return traced.func.cache_key  # type: ignore[attr-defined]


@functools.lru_cache(maxsize=64)
def _cache_key(description: Hashable) -> CacheKey:
    """Returns the same object for equal descriptions. `jit` compares it at every call, so that must be quick."""
    return CacheKey()


@functools.lru_cache(maxsize=16)
def _keys_of_forward(description: Hashable) -> list[CacheKey]:
    """Returns the same list for equal descriptions of the logits and their rules. The caller adds the cache key."""
    return []


@dataclasses.dataclass
class _Describer:
    """Turns a traced program into a value that is equal only for equal programs."""

    with_rules: bool  # Whether derivative rules count, by their equation's identity. A gradient's trace needs none.
    _by_id: dict[int, Hashable] = dataclasses.field(default_factory=dict)

    def describe(self, value: Any) -> Hashable:
        """Describes a program, an array or a parameter of an operation."""
        if isinstance(value, core.ClosedJaxpr | core.Jaxpr):
            if id(value) not in self._by_id:
                self._by_id[id(value)] = self._program(value)
            return self._by_id[id(value)]
        if isinstance(value, tuple | list):
            return tuple(map(self.describe, value))
        if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            return value.dtype, self.describe(jax.random.key_data(value))
        if hasattr(value, "__array__") and not isinstance(value, type):
            array = np.asarray(value)
            return array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
        # With the type, since 1 == 1.0 == True, and as text, since 0.0 == -0.0.
        return type(value).__name__, repr(value) if isinstance(value, float) else value

    def _program(self, program: Any) -> Hashable:
        """Lists a jaxpr's constants and equations, with its variables numbered in the order of their first use."""
        jaxpr, numbers = getattr(program, "jaxpr", program), dict[Any, int]()

        def name(atom: Any) -> Hashable:
            if isinstance(atom, core.Literal):
                return atom.aval, self.describe(atom.val)
            return atom.aval, numbers.setdefault(atom, len(numbers))

        def describe_equation(equation: Any) -> Hashable:
            parameters = equation.params
            if equation.primitive.name in _WITH_DERIVATIVE_RULES:
                parameters = {"call_jaxpr": parameters["call_jaxpr"], "rules": equation if self.with_rules else None}
            atoms = tuple(map(name, [*equation.invars, *equation.outvars]))
            return equation.primitive, atoms, self.describe(sorted(parameters.items()))

        return (
            self.describe(getattr(program, "consts", ())),
            tuple(map(name, [*jaxpr.constvars, *jaxpr.invars])),
            tuple(map(describe_equation, jaxpr.eqns)),
            tuple(map(name, jaxpr.outvars)),
        )
