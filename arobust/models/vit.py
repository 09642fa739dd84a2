"""Implements ViT: Dosovitskiy et al., "An Image is Worth 16x16 Words" (2021)."""

from functools import partial
from typing import Any, NamedTuple

import jax
from flax import nnx

from arobust.models import layers, pytorch
from arobust.models.layers import Chain, Dense, init
from arobust.models.options import Option, multiple_of


class Size(NamedTuple):
    """Holds the dimensions and the initialisation of a ViT. The defaults follow timm."""

    patch: int
    width: int
    depth: int
    heads: int
    mlp_width: int
    qkv_bias: bool = True
    dropout: float = 0.0
    eps: float = 1e-6
    dense_init: init.Scheme = init.gaussian(0.02)
    class_token_std: float = 1e-6
    position_std: float = 0.02

    @property
    def options(self) -> dict[str, Option]:
        return {
            "patch": multiple_of(1, default=self.patch),
            "width": multiple_of(self.heads, default=self.width),
            "depth": multiple_of(1, default=self.depth),
        }


SMALL_16 = Size(16, 384, 12, 6, 1536)
BASE_16 = Size(16, 768, 12, 12, 3072)
CIFAR = Size(4, 512, 6, 8, 512, False, 0.1, 1e-5, init.pytorch_default, class_token_std=1.0, position_std=1.0)
SMALL = Size(4, 64, 2, 2, 128, dense_init=init.pytorch_default, position_std=0.2)
SMALL_OPTIONS = SMALL.options | {"patch": multiple_of(1, default=None)}


def encoder(size: Size, *, scale: float | None = None, rngs: nnx.Rngs) -> Chain:
    """Builds a ViT's transformer blocks. `scale` replaces the usual factor on the attention logits."""
    attention = partial(layers.SelfAttention, qkv_bias=size.qkv_bias, scale=scale, init=size.dense_init, rngs=rngs)
    return Chain(
        layers.TransformerBlock(
            size.width,
            attention(size.width, size.heads),
            layers.Mlp(size.width, size.mlp_width, dropout=size.dropout, init=size.dense_init, rngs=rngs),
            eps=size.eps,
            drop=layers.Dropout(size.dropout, rngs=rngs),
        )
        for _ in range(size.depth)
    )


class ViT(nnx.Module):
    """Classifies by the class token of a transformer over patches. `hidden_head` adds a hidden layer to the head."""

    def __init__(
        self,
        size: Size,
        *,
        scale: float | None = None,
        hidden_head: bool = False,
        num_classes: int,
        image_size: int,
        rngs: nnx.Rngs,
    ) -> None:
        self.embed = layers.PatchTokens(3, size.width, size.patch, size.class_token_std, rngs=rngs)
        self.positions = init.normal(rngs, ((image_size // size.patch) ** 2 + 1, size.width), size.position_std)
        self.dropout = layers.Dropout(size.dropout, rngs=rngs)
        self.blocks = encoder(size, scale=scale, rngs=rngs)
        self.norm = layers.LayerNorm(size.width, eps=size.eps)
        self.hidden = Dense(size.width, size.width, rngs=rngs) if hidden_head else None
        self.head = Dense(size.width, num_classes, init=size.dense_init, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.dropout(self.embed(x) + self.positions[...].astype(x.dtype))
        x = self.norm(self.blocks(x)[:, 0])
        return self.head(x if self.hidden is None else self.dropout(layers.gelu(self.hidden(x))))


def _resized(size: Size, *, patch: int, width: int, depth: int, **more: Any) -> ViT:
    """Builds a ViT of other dimensions than `size`. The number of heads stays, and the MLP widens in proportion."""
    mlp_width = size.mlp_width * width // size.width
    return ViT(size._replace(patch=patch, width=width, depth=depth, mlp_width=mlp_width), **more)


vit_s16 = partial(_resized, SMALL_16)
vit_b16 = partial(_resized, BASE_16)


def vit_cifar(*, width: int, **more: Any) -> ViT:
    # The paper's source scales attention by the model's width, not the head's.
    return _resized(CIFAR, width=width, scale=width**-0.5, hidden_head=True, **more)


def small_vit(*, patch: int | None, image_size: int, **more: Any) -> ViT:
    """Builds a small ViT for quick runs. It is not one of the paper's networks.

    By default a patch's side is a quarter of the image's, but at least 4 pixels.
    """
    return _resized(SMALL, patch=patch or max(image_size // 4, 4), image_size=image_size, **more)


PYTORCH_NAMES: pytorch.Renames = (
    (r"^embed\.class_token", "cls_token"),
    (r"^embed\.conv", "patch_embed.proj"),
    (r"^positions", "pos_embed"),
    *pytorch.TIMM_BLOCK_NAMES,
)
