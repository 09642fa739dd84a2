"""Pools feature maps without `reduce_window`, whose gradient takes ten times as long on CPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from arobust.kernels.convolution import convolve
from arobust.kernels.geometry import Geometry


def global_average(x: Float[Array, "batch *positions channels"]) -> Float[Array, "batch channels"]:
    """Averages over all positions of a feature map, or all tokens of a sequence."""
    return x.mean(axis=tuple(range(1, x.ndim - 1)))


def max_pool(x: jax.Array, size: int, stride: int, padding: int) -> jax.Array:
    """Takes the maximum of each square window. Tied maxima share the gradient, where PyTorch gives it to the first."""
    x = jnp.pad(x, [(0, 0), (padding, padding), (padding, padding), (0, 0)], constant_values=-jnp.inf)
    for axis in (1, 2):
        span = (x.shape[axis] - size) // stride * stride + 1
        x = functools.reduce(jnp.maximum, [jax.lax.slice_in_dim(x, i, i + span, stride, axis) for i in range(size)])
    return x


def halve(x: jax.Array) -> jax.Array:
    """Averages each 2x2 square of a feature map, whose sides must be even."""
    return (x[:, ::2, ::2] + x[:, ::2, 1::2] + x[:, 1::2, ::2] + x[:, 1::2, 1::2]) / 4


def local_average(x: jax.Array) -> jax.Array:
    """Averages each pixel's 3x3 neighbourhood, leaving out the part that lies outside the feature map."""
    channels = x.shape[-1]
    sums = convolve(x, jnp.ones((3, 3, 1, channels), x.dtype), Geometry(((1, 1), (1, 1)), groups=channels))
    rows, columns = (np.convolve(np.ones(side), np.ones(3))[1:-1] for side in x.shape[1:3])
    return sums / jnp.asarray(np.outer(rows, columns)[..., None], x.dtype)
