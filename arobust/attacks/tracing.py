"""Lets `jit` reuse a model's compiled programs exactly when the model still computes the same thing.

`jit` recognises a function by its identity. So it misses a change in anything that the function reads besides its
arguments: a global, a closure, a mutated attribute, a patched method. Here the model is traced again at each use,
which costs far less than compiling, and is recognised by the operations and constants that the trace recorded.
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

# The derivative rules of these operations are new Python objects in every trace. What they compute is in the trace
# already, since it includes the gradient.
_WITH_DERIVATIVE_RULES = ("custom_jvp_call", "custom_vjp_call")


class Token:
    """Stands for what a classifier computes."""


@dataclasses.dataclass(frozen=True)
class _Computation:
    """Wraps a classifier for `jit`'s cache. Two are equal if their `token`s are."""

    token: Token
    structure: Any = dataclasses.field(compare=False)

    def __call__(self, leaves: list[Any], images: jax.Array) -> jax.Array:
        return jax.tree.unflatten(self.structure, leaves)(images)


def as_traced_now(classifier: Partial, shape: tuple[int, ...]) -> Partial:
    """Wraps the classifier so that `jit` reuses a compiled program only if it still traces to the same operations.

    The trace covers the logits and the input gradient for a float32 batch of this shape. The classifier's leaves, such
    as an NNX module's weights, stay arguments, so new values for them cause no compilation.
    """
    leaves, structure = jax.tree.flatten(classifier)

    def logits_and_gradient(leaves: list[Any], images: jax.Array) -> Any:
        logits, pull_back = jax.vjp(jax.tree.unflatten(structure, leaves), images)
        return logits, pull_back(logits)

    try:
        program = jax.make_jaxpr(logits_and_gradient)(leaves, jax.ShapeDtypeStruct(shape, jnp.float32))
        token = _token(_describe(program, {}))
    except Exception:
        # The model has no gradient, or holds something that cannot be compared, such as an outer trace's value. It
        # then shares nothing, which is always safe. A real error comes up again when the model is used.
        token = Token()
    return Partial(_Computation(token, structure), leaves)


def token_of(traced: Partial) -> Token:
    """Returns the token of a classifier from `as_traced_now`."""
    return traced.func.token  # type: ignore[attr-defined]


@functools.lru_cache(maxsize=64)
def _token(description: Hashable) -> Token:
    """Returns the same object for equal descriptions. `jit` compares it at every call, so that must be quick."""
    return Token()


def _describe(value: Any, seen: dict[int, Hashable]) -> Hashable:
    """Returns a value that is equal only for equal programs, arrays or parameters. `seen` holds programs by `id`."""
    if isinstance(value, core.ClosedJaxpr | core.Jaxpr):
        if id(value) not in seen:
            seen[id(value)] = _describe_program(value, seen)
        return seen[id(value)]
    if isinstance(value, tuple | list):
        return tuple(_describe(item, seen) for item in value)
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        return value.dtype, _describe(jax.random.key_data(value), seen)
    if hasattr(value, "__array__") and not isinstance(value, type):
        array = np.asarray(value)
        return array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
    # With the type, since 1 == 1.0 == True, and as text, since 0.0 == -0.0.
    return type(value).__name__, repr(value) if isinstance(value, float) else value


def _describe_program(program: Any, seen: dict[int, Hashable]) -> Hashable:
    """Lists a jaxpr's constants and equations, with its variables numbered in the order of their first use."""
    jaxpr, numbers = getattr(program, "jaxpr", program), dict[Any, int]()

    def name(atom: Any) -> Hashable:
        if isinstance(atom, core.Literal):
            return atom.aval, _describe(atom.val, seen)
        return atom.aval, numbers.setdefault(atom, len(numbers))

    def describe_equation(equation: Any) -> Hashable:
        parameters = equation.params
        if equation.primitive.name in _WITH_DERIVATIVE_RULES:
            parameters = {"call_jaxpr": parameters["call_jaxpr"]}
        atoms = tuple(map(name, [*equation.invars, *equation.outvars]))
        return equation.primitive, atoms, _describe(sorted(parameters.items()), seen)

    return (
        _describe(getattr(program, "consts", ()), seen),
        tuple(map(name, [*jaxpr.constvars, *jaxpr.invars])),
        tuple(map(describe_equation, jaxpr.eqns)),
        tuple(map(name, jaxpr.outvars)),
    )
