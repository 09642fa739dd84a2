"""Small combinations of layers that several families use."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx

from arobust.models.layers.init import Scheme, pytorch_default
from arobust.models.layers.linear import Conv, Dense
from arobust.models.layers.norms import BatchNorm, LayerNorm

Layer = Callable[[jax.Array], jax.Array]


@jax.custom_jvp
def gelu(x: jax.Array) -> jax.Array:
    """The exact GELU. `jax.nn.gelu` is the tanh form by default, and otherwise calls the slower `erfc`."""
    return (x * _normal_cdf(x.astype(jnp.float32))).astype(x.dtype)


@gelu.defjvp
def _gelu_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    # One array is kept for the backward pass, where automatic differentiation keeps three.
    x = primals[0].astype(jnp.float32)
    slope = _normal_cdf(x) + x * jnp.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
    return gelu(primals[0]), tangents[0] * slope.astype(primals[0].dtype)


def _normal_cdf(x: jax.Array) -> jax.Array:
    return 0.5 + 0.5 * jax.lax.erf(x * math.sqrt(0.5))


class DropPath(nnx.Module):
    """Stochastic depth (Huang et al., 2016): drops a residual branch for whole examples."""

    def __init__(self, rate: float, *, rngs: nnx.Rngs) -> None:
        self.dropout = nnx.Dropout(rate, rngs=rngs) if rate else None

    def __call__(self, x: jax.Array) -> jax.Array:
        if self.dropout is None:
            return x
        return x * self.dropout(jnp.ones((len(x),) + (1,) * (x.ndim - 1), x.dtype))


class ConvNorm(nnx.Module):
    """A convolution that keeps the map's size but for its stride, batch norm, and an optional activation."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        size: int,
        *,
        stride: int = 1,
        groups: int = 1,
        bias: bool = False,
        activation: Layer | None = None,
        init: Scheme = pytorch_default,
        rngs: nnx.Rngs,
    ) -> None:
        self.conv = Conv(inputs, outputs, size, stride=stride, groups=groups, bias=bias, init=init, rngs=rngs)
        self.norm = BatchNorm(outputs)
        self.activation = activation

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.norm(self.conv(x))
        return x if self.activation is None else self.activation(x)


class Mlp(nnx.Module):
    """Two dense layers. `dropout` acts between them."""

    def __init__(
        self,
        width: int,
        hidden: int,
        *,
        outputs: int | None = None,
        activation: Layer = gelu,
        dropout: float = 0.0,
        init: Scheme = pytorch_default,
        rngs: nnx.Rngs,
    ) -> None:
        self.expand = Dense(width, hidden, init=init, rngs=rngs)
        self.activation = activation
        self.dropout = nnx.Dropout(dropout, rngs=rngs) if dropout else None
        self.project = Dense(hidden, outputs or width, init=init, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.activation(self.expand(x))
        return self.project(x if self.dropout is None else self.dropout(x))


class TransformerBlock(nnx.Module):
    """The pre-norm block, around any attention and MLP. `drop`, a dropout or `DropPath`, ends both branches."""

    def __init__(
        self, width: int, attention: Layer, mlp: Layer, *, eps: float = 1e-5, drop: Layer | None = None
    ) -> None:
        self.attention_norm = LayerNorm(width, eps=eps)
        self.attention = attention
        self.mlp_norm = LayerNorm(width, eps=eps)
        self.mlp = mlp
        self.drop = drop

    def __call__(self, x: jax.Array) -> jax.Array:
        for norm, layer in ((self.attention_norm, self.attention), (self.mlp_norm, self.mlp)):
            branch = layer(norm(x))
            x = x + (branch if self.drop is None else self.drop(branch))
        return x
