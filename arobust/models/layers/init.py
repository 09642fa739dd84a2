"""Draws the initial values of parameters.

They are drawn by NumPy, seeded from `rngs`. `jax.random` would compile a program for every shape, which takes
longer than the first training step, and its normal draws differ between JAX versions.
"""

import math
from collections.abc import Callable

import jax
import numpy as np
from flax import nnx

Shape = tuple[int, ...]
# A scheme takes a kernel's shape, (..., inputs, outputs), and returns the initial kernel and bias.
Scheme = Callable[[nnx.Rngs, Shape], tuple[nnx.Param, nnx.Param]]


def draw(rngs: nnx.Rngs, shape: Shape, sample: Callable[[np.random.Generator], np.ndarray]) -> jax.Array:
    """Calls `sample` with a NumPy generator seeded from `rngs`, and returns its result as a float32 array.

    `shape` must be the shape of that result. It lets this function work under `jit` and `eval_shape` too.
    """

    def on_host(seed: jax.Array) -> np.ndarray:
        return sample(np.random.default_rng(np.asarray(seed))).astype(np.float32, copy=False)

    seed = jax.random.key_data(rngs.params())
    if isinstance(seed, jax.core.Tracer):
        return jax.pure_callback(on_host, jax.ShapeDtypeStruct(shape, np.float32), seed)
    return jax.device_put(on_host(seed))


def full(shape: Shape, value: float) -> jax.Array:
    """Returns a float32 array filled with `value`. Unlike `jnp.full`, it compiles nothing."""
    return jax.device_put(np.full(shape, value, np.float32))


def constant(shape: Shape, value: float = 0.0) -> nnx.Param:
    return nnx.Param(full(shape, value))


def normal(rngs: nnx.Rngs, shape: Shape, std: float) -> nnx.Param:
    return nnx.Param(draw(rngs, shape, lambda rng: std * rng.standard_normal(shape, np.float32)))


def uniform(rngs: nnx.Rngs, shape: Shape, bound: float) -> nnx.Param:
    return nnx.Param(draw(rngs, shape, lambda rng: bound * (2 * rng.random(shape, np.float32) - 1)))


def pytorch_default(rngs: nnx.Rngs, shape: Shape) -> tuple[nnx.Param, nnx.Param]:
    """Draws kernel and bias uniformly within 1 / sqrt(fan-in) of zero, as PyTorch's layers do."""
    bound = math.prod(shape[:-1]) ** -0.5
    return uniform(rngs, shape, bound), uniform(rngs, shape[-1:], bound)


def gaussian(std: float) -> Scheme:
    """Returns the scheme that draws a normal kernel of deviation `std`, and sets the bias to zero.

    It also replaces timm's truncated normal, whose cut at 2.0 lies far out in the tail.
    """
    return lambda rngs, shape: (normal(rngs, shape, std), constant(shape[-1:]))


def he_in(rngs: nnx.Rngs, shape: Shape) -> tuple[nnx.Param, nnx.Param]:
    """Draws a normal kernel of variance 2 / fan-in, and sets the bias to zero."""
    return gaussian(math.sqrt(2 / math.prod(shape[:-1])))(rngs, shape)


def he_out(rngs: nnx.Rngs, shape: Shape) -> tuple[nnx.Param, nnx.Param]:
    """Draws a normal kernel of variance 2 / fan-out, and sets the bias to zero."""
    return gaussian(math.sqrt(2 / (math.prod(shape[:-2]) * shape[-1])))(rngs, shape)


def lecun(rngs: nnx.Rngs, shape: Shape) -> tuple[nnx.Param, nnx.Param]:
    """Draws a normal kernel of variance 1 / fan-in, and sets the bias to zero."""
    return gaussian(math.prod(shape[:-1]) ** -0.5)(rngs, shape)


def zero_bias(rngs: nnx.Rngs, shape: Shape) -> tuple[nnx.Param, nnx.Param]:
    """Draws the kernel as `pytorch_default` does, and sets the bias to zero."""
    return pytorch_default(rngs, shape)[0], constant(shape[-1:])
