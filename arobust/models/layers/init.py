"""Initial parameters.

They are drawn by NumPy, seeded from `rngs`. `jax.random` would compile a program for every shape, which takes
longer than the first training step, and its normal draws differ between JAX versions.
"""

import math
from collections.abc import Callable

import jax
import numpy as np
from flax import nnx

Shape = tuple[int, ...]
# Gives the kernel and the bias for a kernel of shape (..., inputs, outputs).
Scheme = Callable[[nnx.Rngs, Shape], tuple[nnx.Param, nnx.Param]]


def draw(rngs: nnx.Rngs, shape: Shape, sample: Callable[[np.random.Generator], np.ndarray]) -> jax.Array:
    """`sample`'s float32 array of the given shape. It also works under `jit` and `eval_shape`."""

    def on_host(seed: jax.Array) -> np.ndarray:
        return sample(np.random.default_rng(np.asarray(seed))).astype(np.float32, copy=False)

    seed = jax.random.key_data(rngs.params())
    if isinstance(seed, jax.core.Tracer):
        return jax.pure_callback(on_host, jax.ShapeDtypeStruct(shape, np.float32), seed)
    return jax.device_put(on_host(seed))


def full(shape: Shape, value: float) -> jax.Array:
    return jax.device_put(np.full(shape, value, np.float32))


def constant(shape: Shape, value: float = 0.0) -> nnx.Param:
    return nnx.Param(full(shape, value))


def normal(rngs: nnx.Rngs, shape: Shape, std: float) -> nnx.Param:
    return nnx.Param(draw(rngs, shape, lambda rng: std * rng.standard_normal(shape, np.float32)))


def uniform(rngs: nnx.Rngs, shape: Shape, bound: float) -> nnx.Param:
    return nnx.Param(draw(rngs, shape, lambda rng: bound * (2 * rng.random(shape, np.float32) - 1)))


def pytorch_default(rngs: nnx.Rngs, shape: Shape) -> tuple[nnx.Param, nnx.Param]:
    bound = math.prod(shape[:-1]) ** -0.5
    return uniform(rngs, shape, bound), uniform(rngs, shape[-1:], bound)


def gaussian(std: float) -> Scheme:
    """Also stands for timm's "truncated" normal, whose cut at 2.0 lies far out in the tail."""
    return lambda rngs, shape: (normal(rngs, shape, std), constant(shape[-1:]))


def he_in(rngs: nnx.Rngs, shape: Shape) -> tuple[nnx.Param, nnx.Param]:
    return gaussian(math.sqrt(2 / math.prod(shape[:-1])))(rngs, shape)


def he_out(rngs: nnx.Rngs, shape: Shape) -> tuple[nnx.Param, nnx.Param]:
    return gaussian(math.sqrt(2 / (math.prod(shape[:-2]) * shape[-1])))(rngs, shape)


def lecun(rngs: nnx.Rngs, shape: Shape) -> tuple[nnx.Param, nnx.Param]:
    return gaussian(math.prod(shape[:-1]) ** -0.5)(rngs, shape)


def zero_bias(rngs: nnx.Rngs, shape: Shape) -> tuple[nnx.Param, nnx.Param]:
    """PyTorch's default kernel."""
    return pytorch_default(rngs, shape)[0], constant(shape[-1:])
