"""Implements CeiT-T: Yuan et al., "Incorporating Convolution Designs into Visual Transformers" (2021).

This is the community version that the paper used at both image sizes. It has no attention over the layers' class
tokens, so the last block's MLP cannot reach the output.
"""

from functools import partial

import jax
from flax import nnx

from arobust.models import layers
from arobust.models.layers import Chain, LayerNorm, init

WIDTH, MLP_WIDTH = 192, 768


class Block(nnx.Module):
    """Applies attention to all tokens, then an MLP with a depthwise convolution inside to the patch tokens only."""

    def __init__(self, *, rngs: nnx.Rngs) -> None:
        self.attention_norm = LayerNorm(WIDTH)
        self.attention = layers.SelfAttention(WIDTH, 3, qkv_bias=False, rngs=rngs)
        self.mlp_norm = LayerNorm(WIDTH)
        conv = partial(layers.ConvNorm, activation=layers.gelu, rngs=rngs)
        self.mlp = Chain(
            [
                conv(WIDTH, MLP_WIDTH, 1, bias=True),
                conv(MLP_WIDTH, MLP_WIDTH, 3, groups=MLP_WIDTH),
                conv(MLP_WIDTH, WIDTH, 1, bias=True),
            ]
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x + self.attention(self.attention_norm(x))
        return layers.add_to_patches(x, lambda grid: self.mlp(self.mlp_norm(grid)))


class CeiT(nnx.Module):
    """Classifies with a transformer whose patches are cut from the output of a convolutional stem."""

    def __init__(self, *, num_classes: int, image_size: int, rngs: nnx.Rngs) -> None:
        self.stem = Chain([layers.Conv(3, 32, 5, stride=2, padding=3, rngs=rngs), layers.BatchNorm(32)])
        self.embed = layers.PatchTokens(32, WIDTH, 4, 1.0, rngs=rngs)
        self.positions = init.normal(rngs, ((image_size // 16) ** 2 + 1, WIDTH), 1.0)
        self.blocks = Chain(Block(rngs=rngs) for _ in range(12))
        self.norm = LayerNorm(WIDTH)
        self.head = layers.Dense(WIDTH, num_classes, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.embed(layers.max_pool(self.stem(x), 3, 2, 0)) + self.positions[...].astype(x.dtype)
        return self.head(self.norm(self.blocks(x)[:, 0]))
