"""Implements CPVT: Chu et al., "Conditional Positional Encodings for Vision Transformers" (2023).

Its authors published no model code, so this is a reconstruction: a ViT whose position table is replaced by a
depthwise convolution after the first block.
"""

from functools import partial

import jax
from flax import nnx

from arobust.models import layers, vit


class CPVT(nnx.Module):
    def __init__(self, size: vit.Size, *, num_classes: int, image_size: int, rngs: nnx.Rngs) -> None:
        self.embed = layers.PatchTokens(3, size.width, size.patch, size.class_token_std, rngs=rngs)
        self.dropout = layers.Dropout(size.dropout, rngs=rngs)
        self.blocks = vit.encoder(size, rngs=rngs)
        self.position_conv = layers.Conv(size.width, size.width, 3, groups=size.width, rngs=rngs)
        self.norm = layers.LayerNorm(size.width, eps=size.eps)
        self.head = layers.Dense(size.width, num_classes, init=size.dense_init, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        first, *rest = self.blocks
        x = layers.add_to_patches(first(self.dropout(self.embed(x))), self.position_conv)
        for block in rest:
            x = block(x)
        return self.head(self.norm(x[:, 0]))


cpvt_s = partial(CPVT, vit.SMALL_16)
cpvt_cifar = partial(CPVT, vit.CIFAR)
