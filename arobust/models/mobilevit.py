"""Implements MobileViT-S: Mehta and Rastegari, "MobileViT" (2022), in the community version that the paper used.

Its attention heads have 32 channels between them, and its MLP widths differ from timm's.
"""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx

from arobust.models import layers
from arobust.models.layers import Chain, ConvNorm

ATTENTION_WIDTH = 32
_activated = partial(ConvNorm, activation=jax.nn.silu)


class InvertedResidual(nnx.Module):
    """Applies MobileNetV2's block: it widens the channels, convolves each one, and narrows them again."""

    def __init__(self, inputs: int, outputs: int, stride: int, *, rngs: nnx.Rngs) -> None:
        hidden = 4 * inputs
        self.expand = _activated(inputs, hidden, 1, rngs=rngs)
        self.depthwise = _activated(hidden, hidden, 3, stride=stride, groups=hidden, rngs=rngs)
        self.project = ConvNorm(hidden, outputs, 1, rngs=rngs)
        self.adds_input = stride == 1 and inputs == outputs

    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.project(self.depthwise(self.expand(x)))
        return x + y if self.adds_input else y


class Block(nnx.Module):
    """Runs a transformer across 2x2 patches, separately for each of the four places within a patch."""

    def __init__(self, channels: int, width: int, depth: int, mlp_width: int, heads: int, *, rngs: nnx.Rngs) -> None:
        self.local = Chain([_activated(channels, channels, 3, rngs=rngs), _activated(channels, width, 1, rngs=rngs)])
        attention = partial(layers.SelfAttention, head_width=ATTENTION_WIDTH // heads, qkv_bias=False, rngs=rngs)
        mlp = partial(layers.Mlp, activation=jax.nn.silu, rngs=rngs)
        self.blocks = Chain(
            layers.TransformerBlock(width, attention(width, heads), mlp(width, mlp_width)) for _ in range(depth)
        )
        self.project = _activated(width, channels, 1, rngs=rngs)
        self.fuse = _activated(2 * channels, channels, 3, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.local(x)
        batch, height, width, channels = y.shape
        patch = 1 if height % 2 or width % 2 else 2  # the last map at 224 px is 7x7
        grid = y.reshape(batch, height // patch, patch, width // patch, patch, channels).transpose(0, 2, 4, 1, 3, 5)
        mixed = self.blocks(grid.reshape(batch * patch * patch, -1, channels))
        y = mixed.reshape(grid.shape).transpose(0, 3, 1, 4, 2, 5).reshape(y.shape)
        return self.fuse(jnp.concatenate([self.project(y), x], axis=-1))


class MobileViT(nnx.Module):
    """Classifies with MobileViT-S. The form for 32 px (`small`) has one attention head and two fewer strides."""

    def __init__(self, *, small: bool, num_classes: int, image_size: int, rngs: nnx.Rngs) -> None:
        heads, stride = (1, 1) if small else (4, 2)
        inverted, block = partial(InvertedResidual, rngs=rngs), partial(Block, heads=heads, rngs=rngs)
        self.stem = _activated(3, 16, 3, stride=2, rngs=rngs)
        self.stages = Chain(
            [
                Chain([inverted(16, 32, 1)]),
                Chain([inverted(32, 64, stride), inverted(64, 64, 1), inverted(64, 64, 1)]),
                Chain([inverted(64, 96, 2), block(96, 144, 2, 288)]),
                Chain([inverted(96, 128, 2), block(128, 192, 4, 768)]),
                Chain([inverted(128, 160, stride), block(160, 240, 3, 960)]),
            ]
        )
        self.widen = _activated(160, 640, 1, rngs=rngs)
        self.head = layers.Dense(640, num_classes, bias=False, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.head(layers.global_average(self.widen(self.stages(self.stem(x)))))


mobilevit_s = partial(MobileViT, small=False)
mobilevit_s_cifar = partial(MobileViT, small=True)
