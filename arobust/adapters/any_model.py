"""Counts and hashes the weights of any kind of model, so that a stored evaluation can say what it measured."""

import hashlib
from typing import Any

import jax
import numpy as np
from flax import nnx

from arobust.adapters import jax_models, modules, pytorch
from arobust.adapters.pytorch_network import TorchNetwork


def storable(model: Any) -> Any:
    """Returns a PyTorch module as a `TorchNetwork`, and any other model as it is."""
    return TorchNetwork.of(model) if pytorch.is_module(model) else model


def fingerprint(model: Any, shape: tuple[int, ...], *, randomised: bool) -> str:
    """Returns the SHA-256 of a module's weights, or of the arrays that a function reads on images of this shape."""
    if isinstance(model, nnx.Module):
        return modules.fingerprint(model)
    # Sorted, since their order depends on how JAX traces.
    hashes = sorted(hashlib.sha256(array.tobytes()).digest() for array in _arrays(model, shape, randomised))
    return hashlib.sha256(b"".join(hashes)).hexdigest()


def count_parameters(model: Any, shape: tuple[int, ...], *, randomised: bool) -> int:
    if isinstance(model, nnx.Module):
        return modules.count_parameters(model)
    return sum(array.size for array in _arrays(model, shape, randomised))


def _arrays(function: Any, shape: tuple[int, ...], randomised: bool) -> list[np.ndarray]:
    """Returns the float arrays that a function closes over or is bound to. Those inside its own `jit` are not seen."""
    classifier = jax_models.with_fixed_key(function) if randomised else jax_models.for_evaluation(function)
    program = jax.make_jaxpr(lambda images: classifier(images))(jax.ShapeDtypeStruct((2, *shape[1:]), "float32"))
    return [np.asarray(value) for value in program.consts if jax.dtypes.issubdtype(value.dtype, np.floating)]
