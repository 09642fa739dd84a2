"""Implements softmax attention and relative position biases."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from arobust.kernels import gpu
from arobust.kernels.products import contract
from arobust.models.layers.dropout import Dropout
from arobust.models.layers.fusion import attend_if_fused
from arobust.models.layers.init import Scheme, normal, pytorch_default
from arobust.models.layers.linear import Dense


def split_channels(x: jax.Array, parts: int) -> list[jax.Array]:
    """Cuts the last axis into equal parts, such as queries, keys and values."""
    # With jax 0.10, a GPU's product may fail to compile if it absorbs this gradient's concatenation or reshaping.
    return jnp.split(gpu.fence_gradient(x.reshape(-1, x.shape[-1])).reshape(x.shape), parts, axis=-1)


def split_heads(x: Float[Array, "batch *positions width"], heads: int) -> Float[Array, "batch heads tokens d"]:
    """Splits the channels among `heads`. A feature map's positions become tokens, row by row."""
    return x.reshape(len(x), -1, heads, x.shape[-1] // heads).swapaxes(1, 2)


def merge_heads(x: Float[Array, "batch heads tokens d"]) -> Float[Array, "batch tokens width"]:
    """Joins the heads' channels again, which undoes `split_heads` for a sequence of tokens."""
    return x.swapaxes(1, 2).reshape(len(x), x.shape[2], -1)


def attend(
    queries: Float[Array, "batch heads queries d"],
    keys: Float[Array, "batch heads keys d"],
    values: Float[Array, "batch heads keys e"],
    *,
    scale: float | None = None,
    bias: jax.Array | None = None,
    dropout: nnx.Dropout | None = None,
) -> Float[Array, "batch heads queries e"]:
    """Returns `softmax(scale * queries . keys + bias) values`, with the softmax in float32.

    `scale` defaults to `d ** -0.5`, and `dropout` acts on the attention weights.
    """
    scale = queries.shape[-1] ** -0.5 if scale is None else scale
    drops = dropout is not None and dropout.rate > 0 and not dropout.deterministic
    if bias is None and not drops and (fused := attend_if_fused(queries, keys, values, scale)) is not None:
        return fused
    logits = scale * contract("bhqd,bhkd->bhqk", queries, keys, unrounded=True)
    logits = logits if bias is None else logits + bias
    if dropout is not None and drops:
        return _mix(dropout(jax.nn.softmax(logits)), values).astype(values.dtype)
    return jax.jit(_mix_by_softmax)(logits, values).astype(values.dtype)


def _mix(weights: jax.Array, values: jax.Array) -> jax.Array:
    """Returns the weighted sum of the values for each query, in float32."""
    return contract("bhqk,bhke->bhqe", weights.astype(values.dtype), values)


@jax.custom_jvp
def _mix_by_softmax(logits: jax.Array, values: jax.Array) -> jax.Array:
    return _mix(jax.nn.softmax(logits), values)


@_mix_by_softmax.defjvp
def _mix_by_softmax_jvp(primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
    # As in FlashAttention, the softmax's backward pass then sums over output channels, and not over all keys.
    weights, values = jax.nn.softmax(primals[0]), primals[1]
    mixed, change = _mix(weights, values), weights * tangents[0]
    return mixed, _mix(change, values) - change.sum(axis=-1, keepdims=True) * mixed + _mix(weights, tangents[1])


class SelfAttention(nnx.Module):
    """Applies multi-head self-attention to tokens or a feature map. One dense layer makes queries, keys and values."""

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        head_width: int | None = None,
        outputs: int | None = None,
        qkv_bias: bool = True,
        scale: float | None = None,
        weight_dropout: float = 0.0,
        init: Scheme = pytorch_default,
        rngs: nnx.Rngs,
    ) -> None:
        inner = heads * head_width if head_width else width
        self.heads, self.scale = heads, scale
        self.qkv = Dense(width, 3 * inner, bias=qkv_bias, init=init, rngs=rngs)
        self.dropout = Dropout(weight_dropout, rngs=rngs)
        self.output = Dense(inner, outputs or width, init=init, rngs=rngs)

    def __call__(self, x: jax.Array, bias: jax.Array | None = None) -> jax.Array:
        queries, keys, values = (split_heads(part, self.heads) for part in split_channels(self.qkv(x), 3))
        mixed = attend(queries, keys, values, scale=self.scale, bias=bias, dropout=self.dropout)
        return self.output(merge_heads(mixed).reshape(*x.shape[:-1], -1))


def offsets(side: int, stride: int = 1) -> np.ndarray:
    """Returns each query's position minus each key's on a square feature map, as (row or column, query, key).

    Every pixel is a key, and every `stride`-th pixel of every `stride`-th row is a query.
    """
    grid = np.indices((side, side))
    return grid[:, ::stride, ::stride].reshape(2, -1, 1) - grid.reshape(2, 1, -1)


class RelativeBias(nnx.Module):
    """Learns a bias of the attention logits for each head and each offset between two pixels of a square map."""

    def __init__(self, side: int, heads: int, std: float, *, rngs: nnx.Rngs) -> None:
        self.side = side
        self.table = normal(rngs, ((2 * side - 1) ** 2, heads), std)

    def __call__(self) -> Float[Array, "heads queries keys"]:
        rows, columns = offsets(self.side) + self.side - 1
        return self.table[...].T[:, rows * (2 * self.side - 1) + columns]
