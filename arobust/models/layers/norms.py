"""Defines the normalisation layers. They compute their statistics in float32, whatever the input's dtype."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx

from arobust.kernels import gpu
from arobust.models.layers import init

Activation = Callable[[jax.Array], jax.Array]


class BatchNorm(nnx.Module):
    """Normalises each channel over the batch and all positions, across all devices.

    Unlike Flax's, it feeds the running variance the unbiased estimate, as PyTorch does.
    """

    def __init__(self, width: int, *, scale: float = 1.0, momentum: float = 0.9, eps: float = 1e-5) -> None:
        self.scale = init.constant((width,), scale)
        self.bias = init.constant((width,))
        self.mean = nnx.BatchStat(init.full((width,), 0.0))
        self.var = nnx.BatchStat(init.full((width,), 1.0))
        self.momentum, self.eps = momentum, eps
        self.use_running_average = False

    def __call__(self, x: jax.Array) -> jax.Array:
        values = x.astype(jnp.float32)
        if self.use_running_average:
            return ((values - self.mean[...]) * self.running_gain() + self.bias[...]).astype(x.dtype)
        rows = values.reshape(-1, x.shape[-1])
        mean, var = _batch_moments(*jax.lax.stop_gradient((rows, self.mean[...])))
        for running, value in ((self.mean, mean[0]), (self.var, var[0] * len(rows) / max(len(rows) - 1, 1))):
            running[...] = self.momentum * running[...] + (1 - self.momentum) * value
        scaled = _scale_columns(rows, self.scale[...], mean, jax.lax.rsqrt(var + self.eps))
        return (scaled + self.bias[...]).reshape(x.shape).astype(x.dtype)

    def running_gain(self) -> jax.Array:
        """Returns the factor by which evaluation mode multiplies each channel."""
        return self.scale[...] * jax.lax.rsqrt(self.var[...] + self.eps)

    def set_view(self, use_running_average: bool | None = None) -> None:
        """Lets `nnx.view` choose between the batch's statistics and the running ones."""
        if use_running_average is not None:
            self.use_running_average = use_running_average


class LayerNorm(nnx.Module):
    """Normalises each position over its channels, then scales and shifts each channel."""

    def __init__(self, width: int, *, eps: float = 1e-5) -> None:
        self.scale = init.constant((width,), 1.0)
        self.bias = init.constant((width,))
        self.eps = eps

    def __call__(self, x: jax.Array, activation: Activation = lambda x: x) -> jax.Array:
        return self.fork(x, activation)[1]

    def fork(self, x: jax.Array, activation: Activation = lambda x: x) -> tuple[jax.Array, jax.Array]:
        """Returns `x` itself, for a residual connection, and the norm of `x` after `activation`.

        On a GPU, all between the two fences is one kernel forwards and one backwards, the residual's gradient included.
        Without them XLA tries to fuse each norm with the next across reshapes, and does not finish compiling.
        """
        rows = gpu.fence(x.reshape(-1, x.shape[-1]))
        result = self._scale_and_shift(self.standardize(rows.astype(jnp.float32))).astype(x.dtype)
        return rows.reshape(x.shape), gpu.fence(activation(result)).reshape(x.shape)

    def standardize(self, rows: jax.Array) -> jax.Array:
        """Brings each row of a matrix to mean 0 and variance 1. Subclasses override it to normalise in another way."""
        return standardize_rows(rows, self.eps)

    def _scale_and_shift(self, x: jax.Array) -> jax.Array:
        return x * self.scale[...] + self.bias[...]


class MapNorm(LayerNorm):
    """Normalises each example over its channels and positions together, which is group norm with one group."""

    def fork(self, x: jax.Array, activation: Activation = lambda x: x) -> tuple[jax.Array, jax.Array]:
        standard = self.standardize(x.astype(jnp.float32).reshape(len(x), -1)).reshape(x.shape)
        return x, activation(self._scale_and_shift(standard).astype(x.dtype))


@partial(jax.jit, static_argnums=1)
def standardize_rows(rows: jax.Array, eps: float) -> jax.Array:
    """Brings each row of a matrix to mean 0 and variance 1. `eps` is added to the variance."""
    return _standardize(rows, eps)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _standardize(rows: jax.Array, eps: float) -> jax.Array:
    mean, var = _moments(rows, axis=1)
    return (rows - mean) * jax.lax.rsqrt(var + eps)


@_standardize.defjvp
def _standardize_jvp(eps: float, primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    # The closed form makes fewer passes over the data than differentiating mean and variance one by one.
    (rows,), (change,) = primals, tangents
    mean, var = _moments(rows, axis=1)
    gain = jax.lax.rsqrt(var + eps)
    result = (rows - mean) * gain
    along = result * (change * result).mean(axis=1, keepdims=True)
    return result, gain * (change - change.mean(axis=1, keepdims=True) - along)


@jax.custom_jvp
def _scale_columns(rows: jax.Array, scale: jax.Array, mean: jax.Array, gain: jax.Array) -> jax.Array:
    """Standardises each column of `rows` and multiplies it by `scale`.

    `mean` and `gain` must be the columns' own mean and inverse deviation, because the derivative assumes so.
    """
    return (rows - mean) * (gain * scale)


@_scale_columns.defjvp
def _scale_columns_jvp(primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
    # In this order the backward pass sums over the batch and devices only twice: for the gradients of scale and bias.
    (rows, scale, mean, gain), change = primals, tangents[0] * (primals[1] * primals[3])
    standard = (rows - mean) * gain
    along = tangents[1] - (change * standard).mean(axis=0)
    return _scale_columns(rows, scale, mean, gain), change - change.mean(axis=0) + standard * along


@jax.jit
def _batch_moments(rows: jax.Array, running_mean: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jax.lax.platform_dependent(
        rows, running_mean, cpu=lambda rows, _: _moments(rows, axis=0), default=moments_in_one_pass
    )


def moments_in_one_pass(rows: jax.Array, near_mean: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns each column's mean and variance, with one sum over the devices where `_moments` needs two in a row.

    Measuring from `near_mean`, such as the running mean, keeps the difference of squares from cancelling.
    """
    offsets = rows - near_mean
    offset, square = offsets.mean(0, keepdims=True), jnp.square(offsets).mean(0, keepdims=True)
    return near_mean + offset, jnp.maximum(square - jnp.square(offset), 0)


def _moments(x: jax.Array, axis: int) -> tuple[jax.Array, jax.Array]:
    # Two passes: E[x^2] - E[x]^2 cancels badly when the mean is large.
    mean = x.mean(axis, keepdims=True)
    return mean, jnp.square(x - mean).mean(axis, keepdims=True)
