"""Implements ViTAE-S: Xu et al., "Vision Transformer Advanced by Exploring Intrinsic Inductive Bias".

This is the network as it stood in December 2021.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from arobust.models import layers
from arobust.models.layers import Chain, Conv, ConvNorm, Dense, LayerNorm, init

DENSE_INIT = init.gaussian(0.02)
CELL_WIDTH, WIDTH = 64, 384
FEATURES = 32


class Pyramid(nnx.Module):
    """Concatenates parallel convolutions with dilations 1, 2, ..., one for each of `paddings`."""

    def __init__(
        self, inputs: int, outputs: int, size: int, stride: int, paddings: tuple[int, ...], *, rngs: nnx.Rngs
    ) -> None:
        self.width = outputs * len(paddings)
        self.convs = nnx.List(
            Conv(inputs, outputs, size, stride=stride, padding=padding, dilation=dilation, rngs=rngs)
            for dilation, padding in enumerate(paddings, start=1)
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        return layers.gelu(jnp.concatenate([conv(x) for conv in self.convs], axis=-1))


def _orthogonal_features(rng: np.random.Generator) -> np.ndarray:
    return math.sqrt(FEATURES) * np.linalg.qr(rng.standard_normal((CELL_WIDTH, FEATURES))).Q


class Performer(nnx.Module):
    """Approximates attention at linear cost, through frozen random features (Choromanski et al., 2021)."""

    def __init__(self, inputs: int, *, rngs: nnx.Rngs) -> None:
        self.kqv = Dense(inputs, 3 * CELL_WIDTH, init=DENSE_INIT, rngs=rngs)
        self.features = nnx.Variable(init.draw(rngs, (CELL_WIDTH, FEATURES), _orthogonal_features))
        self.output = Dense(CELL_WIDTH, CELL_WIDTH, init=DENSE_INIT, rngs=rngs)
        self.dropout = layers.Dropout(0.1, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        tokens = self.kqv(x).reshape(len(x), -1, 3 * CELL_WIDTH).astype(jnp.float32)  # exp needs the precision
        keys, queries, values = layers.split_channels(tokens, 3)
        keys, queries = (
            jnp.exp(u @ self.features[...] - jnp.square(u).sum(-1, keepdims=True) / 2) / math.sqrt(FEATURES)
            for u in (keys, queries)
        )
        totals = queries @ keys.sum(axis=1)[..., None]
        mixed = queries @ (keys.swapaxes(1, 2) @ values) / (totals + 1e-8)
        result = values.astype(x.dtype) + self.dropout(self.output(mixed.astype(x.dtype)))
        return result.reshape(*x.shape[:-1], CELL_WIDTH)


class ReductionCell(nnx.Module):
    """Downsamples by a `Pyramid` and attention, adds three convolutions of the input, and applies an MLP."""

    def __init__(self, inputs: int, pyramid: Pyramid, first_strides: tuple[int, int], *, rngs: nnx.Rngs) -> None:
        self.pyramid = pyramid
        self.attention_norm = LayerNorm(pyramid.width)
        self.attention = Performer(pyramid.width, rngs=rngs)
        self.side_in = Conv(inputs, CELL_WIDTH, 3, stride=first_strides[0], rngs=rngs)
        self.side_middle = ConvNorm(CELL_WIDTH, CELL_WIDTH, 3, stride=first_strides[1], bias=True, rngs=rngs)
        self.side_out = Conv(CELL_WIDTH, CELL_WIDTH, 3, rngs=rngs)
        self.mlp_norm = LayerNorm(CELL_WIDTH)
        self.mlp = layers.Mlp(CELL_WIDTH, CELL_WIDTH, init=DENSE_INIT, rngs=rngs)
        self.dropout = layers.Dropout(0.1, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        side = x
        for conv in (self.side_in, self.side_middle, self.side_out):
            side = jax.nn.silu(conv(side))
        x = self.attention(self.attention_norm(self.pyramid(x))) + side
        return x + self.dropout(self.mlp(self.mlp_norm(x)))


class NormalCell(layers.TransformerBlock):
    """Applies a transformer block that has grouped convolutions in parallel with its attention."""

    def __init__(self, *, rngs: nnx.Rngs) -> None:
        attention = layers.SelfAttention(WIDTH, 6, init=DENSE_INIT, rngs=rngs)
        super().__init__(WIDTH, attention, layers.Mlp(WIDTH, 3 * WIDTH, init=DENSE_INIT, rngs=rngs), eps=1e-6)
        conv = partial(ConvNorm, size=3, groups=96, bias=True, activation=jax.nn.silu, rngs=rngs)
        self.side = Chain([conv(WIDTH, 3 * WIDTH), conv(3 * WIDTH, WIDTH), Conv(WIDTH, WIDTH, 3, groups=96, rngs=rngs)])

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x + self.attention(self.attention_norm(x)) + jax.nn.silu(self.side(x))
        return x + self.mlp(self.mlp_norm(x))


class ViTAE(nnx.Module):
    """Classifies with three downsampling steps and 14 normal cells. The paper uses it at both image sizes."""

    def __init__(self, *, num_classes: int, image_size: int, rngs: nnx.Rngs) -> None:
        pyramid = partial(Pyramid, rngs=rngs)
        self.reductions = Chain(
            [
                ReductionCell(3, pyramid(3, CELL_WIDTH, 7, 4, (2, 5, 8, 11)), (2, 2), rngs=rngs),
                ReductionCell(CELL_WIDTH, pyramid(CELL_WIDTH, CELL_WIDTH, 3, 2, (1, 2, 3)), (2, 1), rngs=rngs),
                pyramid(CELL_WIDTH, WIDTH // 2, 3, 2, (1, 2)),
            ]
        )
        self.blocks = Chain(NormalCell(rngs=rngs) for _ in range(14))
        self.head = Dense(WIDTH, num_classes, init=DENSE_INIT, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.head(layers.global_average(self.blocks(self.reductions(x))))
