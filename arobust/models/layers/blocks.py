"""Defines the small combinations of layers that several families of networks use."""

import itertools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from arobust.models.layers.dropout import Dropout
from arobust.models.layers.init import Scheme, pytorch_default
from arobust.models.layers.linear import Conv, Dense
from arobust.models.layers.norms import BatchNorm, LayerNorm

Layer = Callable[[jax.Array], jax.Array]


@jax.jit  # Under `jit`, a derivative rule is traced only once; see adapters/tracing.py.
def relu(x: jax.Array) -> jax.Array:
    """Computes `jax.nn.relu`, with the same gradient."""
    return _relu(x)


@jax.custom_jvp
def _relu(x: jax.Array) -> jax.Array:
    return jnp.maximum(x, 0)


# The slope is read from the result, so that the input has no second reader and cuDNN can fuse the ReLU into a
# convolution. XLA would turn `result > 0` back into a test of the input.
_relu.defjvps(lambda change, result, _: jnp.where(result == 0, 0, change))


@jax.jit
def gelu(x: jax.Array) -> jax.Array:
    """Computes the exact GELU. `jax.nn.gelu` is the tanh form by default, and otherwise calls the slower `erfc`."""
    return _gelu(x)


@jax.custom_jvp
def _gelu(x: jax.Array) -> jax.Array:
    return (x * _normal_cdf(x.astype(jnp.float32))).astype(x.dtype)


@_gelu.defjvp
def _gelu_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    # One array is kept for the backward pass, where automatic differentiation keeps three.
    x = primals[0].astype(jnp.float32)
    slope = _normal_cdf(x) + x * jnp.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
    return _gelu(primals[0]), tangents[0] * slope.astype(primals[0].dtype)


def _normal_cdf(x: jax.Array) -> jax.Array:
    return 0.5 + 0.5 * jax.lax.erf(x * math.sqrt(0.5))


class ConvNorm(nnx.Module):
    """Applies a convolution, batch norm and an optional activation. `padding` is as for `Conv`."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        size: int,
        *,
        stride: int = 1,
        padding: int | None = None,
        groups: int = 1,
        bias: bool = False,
        norm_scale: float = 1.0,
        activation: Layer | None = None,
        init: Scheme = pytorch_default,
        rngs: nnx.Rngs,
    ) -> None:
        self.conv = Conv(
            inputs, outputs, size, stride=stride, padding=padding, groups=groups, bias=bias, init=init, rngs=rngs
        )
        self.norm = BatchNorm(outputs, scale=norm_scale)
        self.activation = activation

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.conv.with_norm(x, self.norm)
        return x if self.activation is None else self.activation(x)


class NormConv(nnx.Module):
    """Applies batch norm, an activation, dropout and a convolution, which is the order of pre-activation ResNets."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        size: int,
        *,
        stride: int = 1,
        padding: tuple[int, int] | None = None,
        bias: bool = False,
        activation: Layer = relu,
        dropout: float = 0.0,
        init: Scheme = pytorch_default,
        rngs: nnx.Rngs,
    ) -> None:
        self.norm = BatchNorm(inputs)
        self.activation = activation
        self.dropout = Dropout(dropout, rngs=rngs)
        self.conv = Conv(inputs, outputs, size, stride=stride, padding=padding, bias=bias, init=init, rngs=rngs)

    def activate(self, x: jax.Array) -> jax.Array:
        """Applies everything that comes before the convolution."""
        return self.dropout(self.activation(self.norm(x)))

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.conv(self.activate(x))


def apply_activated(branch: Sequence[NormConv], activated: jax.Array) -> jax.Array:
    """Applies a branch to what its first layer's `activate` gave. Each norm may fold into the convolution before it."""
    for before, layer in itertools.pairwise(branch):
        activated = layer.dropout(layer.activation(before.conv.with_norm(activated, layer.norm)))
    return branch[-1].conv(activated)


class Mlp(nnx.Module):
    """Applies two dense layers, with an activation and dropout between them."""

    def __init__(
        self,
        width: int,
        hidden: int,
        *,
        activation: Layer = gelu,
        dropout: float = 0.0,
        init: Scheme = pytorch_default,
        rngs: nnx.Rngs,
    ) -> None:
        self.expand = Dense(width, hidden, init=init, rngs=rngs)
        self.activation = activation
        self.dropout = Dropout(dropout, rngs=rngs)
        self.project = Dense(hidden, width, init=init, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.project(self.dropout(self.activation(self.expand(x))))


def identity(x: jax.Array) -> jax.Array:
    return x


class TransformerBlock(nnx.Module):
    """Adds `attention` and then `mlp` to the residual stream, each with a norm before it and `drop` after it."""

    def __init__(
        self,
        width: int,
        attention: Layer,
        mlp: Layer,
        *,
        norm: type[LayerNorm] = LayerNorm,
        eps: float = 1e-5,
        drop: Layer = identity,
    ) -> None:
        self.attention_norm = norm(width, eps=eps)
        self.attention = attention
        self.mlp_norm = norm(width, eps=eps)
        self.mlp = mlp
        self.drop = drop

    def __call__(self, x: jax.Array) -> jax.Array:
        for norm, branch in ((self.attention_norm, self.attention), (self.mlp_norm, self.mlp)):
            x, normalized = norm.fork(x)
            x = x + self.drop(branch(normalized))
        return x
