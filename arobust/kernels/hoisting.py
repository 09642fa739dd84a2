"""Does a network's work on its weights once, ahead of a loop that calls the network with the same weights.

That work is casts, batch norm's gains, position biases and the like. XLA on a GPU would repeat it at every turn.
"""

import contextvars
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core

_IS_TRACING = contextvars.ContextVar("is tracing for hoisting", default=False)


def is_on() -> bool:
    """Returns whether the running layer is being traced by `hoisted`, so that work on its weights alone is free."""
    return _IS_TRACING.get()


def hoisted(function: Callable[[jax.Array], jax.Array], like: jax.Array) -> Callable[[jax.Array], jax.Array]:
    """Computes now whatever in `function` does not depend on its argument, and returns a function for the rest.

    Only arguments of the shape and dtype of `like` gain. Work inside a `jit`, loop or branch stays there.
    """
    token = _IS_TRACING.set(True)
    try:
        program = jax.make_jaxpr(lambda images: function(images))(like)  # A new function has no cached trace.
    finally:
        _IS_TRACING.reset(token)
    jaxpr, once, each_time = program.jaxpr, [], []
    known = dict.fromkeys(jaxpr.constvars)  # a set that keeps its order
    for equation in jaxpr.eqns:
        if all(atom in known for atom in _variables(equation.invars)) and _is_worth_hoisting(equation):
            once.append(equation)
            known |= dict.fromkeys(equation.outvars)
        else:
            each_time.append(equation)
    read = {*_variables(jaxpr.outvars), *(atom for each in each_time for atom in _variables(each.invars))}
    needed = [variable for variable in known if variable in read]
    constants = jax.core.eval_jaxpr(jaxpr.replace(eqns=once, invars=[], outvars=needed), program.consts)
    rest = jaxpr.replace(eqns=each_time, constvars=needed)

    def call(images: jax.Array) -> jax.Array:
        is_alike = (images.shape, images.dtype) == (like.shape, like.dtype)
        return jax.core.eval_jaxpr(rest, constants, images)[0] if is_alike else function(images)

    return call


def _variables(atoms: list[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, core.Literal)]


def _is_worth_hoisting(equation: Any) -> bool:
    """A broadcast costs nothing inside the kernel that reads it, but would take memory outside. Effects must recur."""
    if equation.primitive.name == "broadcast_in_dim":
        return equation.outvars[0].aval.size == equation.invars[0].aval.size
    return bool(equation.invars) and not equation.effects
