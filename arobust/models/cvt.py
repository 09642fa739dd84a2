"""Implements CvT-13: Wu et al., "Introducing Convolutions to Vision Transformers" (2021).

These are the community versions that the paper used.
"""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx

from arobust.models import layers
from arobust.models.layers import Chain, Dense, LayerNorm

WIDTHS = (64, 192, 384)
DEPTHS = (1, 2, 10)
HEAD_WIDTH = 64


class DeviationNorm(LayerNorm):
    """Adds its epsilon to the deviation and not to the variance, as the layer norm of the source for CIFAR does."""

    def standardize(self, rows: jax.Array) -> jax.Array:
        centred = rows - rows.mean(axis=-1, keepdims=True)
        var = jnp.square(centred).mean(axis=-1, keepdims=True)
        # The square root's gradient is infinite at zero, so a zero variance must not reach it.
        return centred / (jnp.where(var > 0, jnp.sqrt(jnp.where(var > 0, var, 1)), 0) + self.eps)


class ConvAttention(nnx.Module):
    """Applies attention whose projections each start with a depthwise convolution.

    The convolution for the keys and values has a stride of 2, so there are a quarter as many keys as queries.
    """

    def __init__(self, width: int, heads: int, *, rngs: nnx.Rngs) -> None:
        inner, depthwise = heads * HEAD_WIDTH, partial(layers.ConvNorm, width, width, 3, groups=width, rngs=rngs)
        self.heads = heads
        self.query = Chain([depthwise(), Dense(width, inner, bias=False, rngs=rngs)])
        self.key_value = Chain([depthwise(stride=2), Dense(width, 2 * inner, bias=False, rngs=rngs)])
        self.output = Dense(inner, width, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        keys, values = layers.split_channels(self.key_value(x), 2)
        parts = (layers.split_heads(part, self.heads) for part in (self.query(x), keys, values))
        return self.output(layers.merge_heads(layers.attend(*parts))).reshape(x.shape)


class CvT(nnx.Module):
    """Classifies with three stages. `first_size` is the first kernel's side, and `heads` counts each stage's heads."""

    def __init__(
        self,
        first_size: int,
        heads: tuple[int, ...],
        norm: type[LayerNorm],
        *,
        num_classes: int,
        image_size: int,
        rngs: nnx.Rngs,
    ) -> None:
        self.stages = Chain()
        for stage, (inputs, width) in enumerate(zip((3, *WIDTHS), WIDTHS, strict=False)):
            size, stride = (3, 2) if stage else (first_size, 4)
            embed = Chain([layers.Conv(inputs, width, size, stride=stride, rngs=rngs), norm(width)])
            attention = partial(ConvAttention, width, heads[stage], rngs=rngs)
            mlp = partial(layers.Mlp, width, 4 * width, rngs=rngs)
            blocks = [layers.TransformerBlock(width, attention(), mlp(), norm=norm) for _ in range(DEPTHS[stage])]
            self.stages.append(layers.Level(embed, blocks))
        self.head = Dense(WIDTHS[-1], num_classes, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.head(layers.global_average(self.stages(x)))


cvt13 = partial(CvT, 7, (1, 3, 4), LayerNorm)
# A kernel of 3 with a stride of 4 never sees 7 pixels in 16, so their gradients are zero.
cvt13_cifar = partial(CvT, 3, (1, 3, 6), DeviationNorm)
