"""Implements MLP-Mixer: Tolstikhin et al., "MLP-Mixer: An all-MLP Architecture for Vision" (2021)."""

import math
from functools import partial

import jax
from flax import nnx

from arobust.models import layers, pytorch
from arobust.models.layers import LayerNorm, Mlp, init


def _xavier(rngs: nnx.Rngs, shape: init.Shape) -> tuple[nnx.Param, nnx.Param]:
    return init.uniform(rngs, shape, math.sqrt(6 / sum(shape))), init.normal(rngs, shape[-1:], 1e-6)


class Block(nnx.Module):
    """Mixes across tokens with one MLP, and then across channels with another."""

    def __init__(self, width: int, token_mlp: Mlp, channel_mlp: Mlp, eps: float) -> None:
        self.token_norm, self.token_mlp = LayerNorm(width, eps=eps), token_mlp
        self.mlp_norm, self.mlp = LayerNorm(width, eps=eps), channel_mlp

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x + self.token_mlp(self.token_norm(x).swapaxes(1, 2)).swapaxes(1, 2)
        return x + self.mlp(self.mlp_norm(x))


class Mixer(nnx.Module):
    """Classifies the average of the tokens after eight blocks.

    The form for 32 px (`small`) classifies a class token instead, and is initialised with PyTorch's defaults.
    """

    def __init__(
        self,
        patch: int,
        width: int,
        token_mlp_width: int,
        channel_mlp_width: int,
        *,
        small: bool,
        num_classes: int,
        image_size: int,
        rngs: nnx.Rngs,
    ) -> None:
        schemes = (init.lecun, _xavier, init.gaussian(0.0))
        embed_init, mlp_init, head_init = (init.pytorch_default,) * 3 if small else schemes
        eps, tokens = 1e-5 if small else 1e-6, (image_size // patch) ** 2 + small
        mlp = partial(Mlp, init=mlp_init, rngs=rngs)
        self.embed = layers.PatchTokens(3, width, patch, 1.0 if small else None, init=embed_init, rngs=rngs)
        self.blocks = layers.Chain(
            Block(width, mlp(tokens, token_mlp_width), mlp(width, channel_mlp_width), eps) for _ in range(8)
        )
        self.norm = LayerNorm(width, eps=eps)
        self.head = layers.Dense(width, num_classes, init=head_init, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.norm(self.blocks(self.embed(x)))
        return self.head(layers.global_average(x) if self.embed.class_token is None else x[:, 0])


mixer_s16 = partial(Mixer, 16, 512, 256, 2048, small=False)
# The MLP widths look swapped, but they are the source's, and they give the paper's parameter count.
mixer_cifar = partial(Mixer, 4, 128, 512, 64, small=True)

PYTORCH_NAMES: pytorch.Renames = (
    (r"^embed\.conv", "stem.proj"),
    (r"token_norm", "norm1"),
    (r"token_mlp", "mlp_tokens"),
    (r"\.mlp\.", ".mlp_channels."),
    *pytorch.TIMM_BLOCK_NAMES,
)
