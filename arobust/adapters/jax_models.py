"""Turns an NNX module or a JAX function into a classifier that `jit` takes as an argument."""

from functools import partial
from typing import Any

import jax
from flax import nnx
from jax.extend import core
from jax.tree_util import Partial

from arobust.adapters import modules


def for_evaluation(model: Any) -> Partial:
    """Returns `classifier(images)`, in evaluation mode and float32."""
    return modules.as_classifier(modules.in_float32(model) if isinstance(model, nnx.Module) else model)


def with_key(model: Any) -> Partial:
    """Returns `classifier(images, key)` for a randomised model, whose draws then follow from `key` alone.

    A function is given the key. An NNX module has its random streams reseeded with it.
    """
    if isinstance(model, nnx.Module):
        return Partial(_call_reseeded, *nnx.split(modules.in_mode(modules.in_float32(model), training=False)))
    return Partial(partial(_call_with_key, model))


def with_fixed_key(model: Any) -> Partial:
    """Returns `classifier(images)` for one draw of a randomised model."""
    return Partial(lambda classifier, images: classifier(images, jax.random.key(0)), with_key(model))


def calls_python(classifier: Partial, shape: tuple[int, ...]) -> bool:
    """Returns whether the classifier calls back into Python, as `jax.pure_callback` does."""
    program = jax.make_jaxpr(lambda model, images: model(images))(classifier, jax.ShapeDtypeStruct(shape, "float32"))
    return _has_callback(program.jaxpr)


def _has_callback(jaxpr: Any) -> bool:
    return any(each.primitive.name in ("pure_callback", "io_callback") for each in jaxpr.eqns) or any(
        map(_has_callback, core.subjaxprs(jaxpr))
    )


def _call_reseeded(graph: nnx.GraphDef, state: nnx.State, images: jax.Array, key: jax.Array) -> jax.Array:
    model = nnx.merge(graph, state, copy=True)
    modules.reseed(model, key)
    return modules.logits(model, images, training=False, key=key)


def _call_with_key(function: Any, images: jax.Array, key: jax.Array) -> jax.Array:
    return modules.with_two_classes(function(images, key))
