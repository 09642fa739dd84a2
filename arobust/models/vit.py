"""ViT: Dosovitskiy et al., "An Image is Worth 16x16 Words" (2021)."""

import jax
import jax.numpy as jnp
from flax import nnx

from arobust.models import layers
from arobust.models.layers import init


class ViT(nnx.Module):
    def __init__(
        self,
        patch: int,
        width: int,
        depth: int,
        heads: int,
        *,
        num_classes: int,
        image_size: int,
        rngs: nnx.Rngs,
    ) -> None:
        self.embed = layers.Conv(3, width, patch, stride=patch, padding=0, rngs=rngs)
        self.class_token = init.normal(rngs, (1, width), 0.02)
        self.positions = init.normal(rngs, ((image_size // patch) ** 2 + 1, width), 0.2)
        self.blocks = nnx.List(
            layers.TransformerBlock(
                width, layers.SelfAttention(width, heads, rngs=rngs), layers.Mlp(width, 2 * width, rngs=rngs)
            )
            for _ in range(depth)
        )
        self.norm = layers.LayerNorm(width)
        self.head = layers.Dense(width, num_classes, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.embed(x)
        x = x.reshape(len(x), -1, x.shape[-1])
        token = jnp.broadcast_to(self.class_token[...].astype(x.dtype), (len(x), 1, x.shape[-1]))
        x = jnp.concatenate([token, x], axis=1) + self.positions[...].astype(x.dtype)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x[:, 0]))


def small_vit(*, num_classes: int, image_size: int, rngs: nnx.Rngs) -> ViT:
    """For quick runs: at most 16 patches, whatever the image size."""
    return ViT(max(image_size // 4, 4), 64, 2, 2, num_classes=num_classes, image_size=image_size, rngs=rngs)
