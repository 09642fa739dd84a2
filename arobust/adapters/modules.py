"""Holds all that training and evaluation need to know of Flax NNX: modes, named weights and random state."""

import hashlib
import inspect
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.tree_util import Partial
from jaxtyping import Array, Float

from arobust.errors import UserError

# Maps pixels in [0, 1] to logits.
LogitsFunction = Callable[[Float[Array, "batch height width channels"]], Float[Array, "batch classes"]]
Weights = dict[str, jax.Array]
Model = TypeVar("Model", bound=nnx.Module)

_NO_MATRIX = re.compile(r"bias|scale|embed|table|token|^pos(ition|_|$)|^rows$|^columns$")


def in_mode(model: Model, *, training: bool) -> Model:
    """Returns a view of `model` in training or evaluation mode. It shares the weights; `model` keeps its mode."""
    flags = dict.fromkeys(("deterministic", "use_running_average"), not training)
    # An `Rngs` answers to any attribute's name with a stream, which `nnx.view` would take for its `set_view` and call.
    view = nnx.view(model, only=nnx.Not(nnx.Rngs), raise_if_not_found=False, **flags)
    # `nnx.view` skips layers that have these attributes but no `set_view`.
    view.train() if training else view.eval()
    return view


def in_float32(model: Model) -> Model:
    """Returns a view of `model` in which every layer with a half-precision `dtype` computes in float32."""
    view = nnx.merge(*nnx.split(model))
    for _, module in nnx.iter_modules(view):
        if vars(module).get("dtype") in (jnp.bfloat16, jnp.float16):
            module.dtype = jnp.float32  # type: ignore[attr-defined]
    return view


def as_classifier(model: LogitsFunction) -> Partial:
    """Returns `model` in evaluation mode, as a callable that `jit` takes as an argument, with NNX weights traced."""
    if isinstance(model, nnx.Module):
        return Partial(_apply, *nnx.split(in_mode(model, training=False)))
    if not callable(model):
        raise UserError(f"The model must be a module or a JAX function of images, not {type(model).__name__}.")
    # A new wrapper each time: `jit` would otherwise reuse the weights that the function closed over last time.
    return Partial(_apply_function, model if isinstance(model, Partial) else Partial(partial(model)))


def _apply(graph: nnx.GraphDef, state: nnx.State, images: jax.Array) -> jax.Array:
    return logits(nnx.merge(graph, state, copy=True), images, training=False)


def _apply_function(function: Partial, images: jax.Array) -> jax.Array:
    return with_two_classes(function(images))


def logits(model: Any, images: jax.Array, *, training: bool, key: jax.Array | None = None) -> jax.Array:
    """Calls an NNX module. If its `__call__` has a parameter for the mode, such as `train`, or for `key`, it is set."""
    offered: dict[str, Any] = dict.fromkeys(("train", "training", "is_training"), training)
    offered |= dict.fromkeys(("deterministic", "use_running_average"), not training)
    offered |= {} if key is None else {"key": key}
    parameters = inspect.signature(model.__call__).parameters
    return with_two_classes(model(images, **{name: value for name, value in offered.items() if name in parameters}))


def with_two_classes(output: Any) -> Any:
    """Turns a binary classifier's single logit z into the two logits (0, z). Any other output stays as it is."""
    if getattr(output, "shape", ()) and output.shape[1:] in ((), (1,)) and jnp.issubdtype(output.dtype, jnp.floating):
        return jnp.pad(output.reshape(-1, 1), ((0, 0), (1, 0)))
    return output


def _variables(model: nnx.Module, only: nnx.filterlib.Filter) -> dict[str, nnx.Variable]:
    found = nnx.to_flat_state(nnx.state(model, nnx.All(nnx.Variable, only)))
    return {".".join(map(str, path)): variable for path, variable in found}


def get_weights(model: nnx.Module, only: nnx.filterlib.Filter = ...) -> Weights:
    """Returns parameters and buffers by dotted path. Random state is left out: training derives it from the step."""
    lasting = nnx.Not(nnx.Any(nnx.RngState, nnx.Intermediate))
    return {name: variable.get_value() for name, variable in _variables(model, nnx.All(lasting, only)).items()}


def set_weights(model: nnx.Module, weights: Mapping[str, Any]) -> None:
    """Writes these weights, by dotted path, into `model`. Those that are not named stay as they are."""
    variables = _variables(model, ...)
    for name, value in weights.items():
        variables[name].set_value(value)


def with_weights(model: Model, weights: Mapping[str, Any]) -> Model:
    """Returns a separate copy of `model` with these weights. It may be made and changed inside `jit` or `grad`."""
    copy = nnx.clone(model)
    set_weights(copy, weights)
    return copy


def has_random_state(model: nnx.Module) -> bool:
    """Returns whether the model holds a random stream, as one with dropout does."""
    return bool(_variables(model, nnx.RngKey))


def is_built_in(model: Any) -> bool:
    """Returns whether `model` is made of arobust's own layers alone, as the zoo's networks are."""
    return isinstance(model, nnx.Module) and all(
        type(module) in (nnx.List, nnx.Rngs, nnx.RngStream) or type(module).__module__.startswith("arobust.models.")
        for _, module in nnx.iter_modules(model)
    )


def reseed(model: nnx.Module, key: jax.Array) -> None:
    """Makes all of the model's later draws, such as dropout masks, a function of `key` alone."""
    for index, stream in enumerate(_variables(model, nnx.RngKey).values()):
        old = stream.get_value()
        new = jax.random.split(jax.random.fold_in(key, index), old.size).reshape(old.shape)
        stream.set_value(new)
    for count in _variables(model, nnx.RngCount).values():
        count.set_value(jnp.zeros_like(count.get_value()))


def is_norm_or_bias(name: str, value: Any) -> bool:
    """Tells whether a parameter, given by its dotted path, is a bias or a normalisation's scale. Any vector counts."""
    return value.ndim < 2 or name.rpartition(".")[2] in ("bias", "scale")


def is_matrix(name: str, value: Any) -> bool:
    """Tells whether a parameter, given by its dotted path, is a linear map, and no bias, scale or table."""
    word, shape = name.rpartition(".")[2].lower(), getattr(value, "shape", ())
    if word.endswith("kernel"):
        return len(shape) >= 2
    return sum(length > 1 for length in shape) >= 2 and not _NO_MATRIX.search(word)


def output_axis(name: str, value: Any) -> int:
    """Returns a matrix's axis of outputs. It is the last, except in a convolution laid out as in Equinox."""
    is_outputs_first = not name.endswith("kernel") and value.ndim > 2 and value.shape[0] > value.shape[-1]
    return 0 if is_outputs_first else value.ndim - 1


def count_parameters(model: nnx.Module) -> int:
    """Returns the number of trainable values."""
    return sum(value.size for value in get_weights(model, nnx.Param).values())


def fingerprint(model: nnx.Module) -> str:
    """Returns the SHA-256 of the names and values of all weights."""
    digest = hashlib.sha256()
    for name, value in sorted(get_weights(model).items()):
        digest.update(name.encode() + np.asarray(value).tobytes())
    return digest.hexdigest()


def check_fit(expected: Mapping[str, Any], found: Mapping[str, Any], source: object) -> None:
    """Refuses weights whose names or shapes differ from those that a network has."""
    mismatches = [f"it lacks {name}" for name in expected if name not in found]
    mismatches += [f"the network has no place for {name}" for name in found if name not in expected]
    mismatches += [
        f"{name} has shape {tuple(found[name].shape)} where the network needs {tuple(value.shape)}"
        for name, value in expected.items()
        if name in found and tuple(found[name].shape) != tuple(value.shape)
    ]
    if mismatches:
        more = f" (and {len(mismatches) - 3} more)" if len(mismatches) > 3 else ""
        raise UserError(
            f"{source} does not fit the network: {'; '.join(mismatches[:3])}{more}.\n"
            "Check that the network, image size and number of classes are those it was saved from."
        )
