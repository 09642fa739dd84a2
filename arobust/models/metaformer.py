"""Implements one backbone with a choice of token mixers, to compare those with all else equal.

It follows Yu et al., "MetaFormer Baselines for Vision" (2023), at a single resolution. It is not in the paper.
"""

from collections.abc import Callable

import jax
from flax import nnx

from arobust.models import layers, options
from arobust.models.layers import Chain, Conv, Dense, LayerNorm, init
from arobust.models.layers.blocks import identity

_HEAD_WIDTH = 16


class SeparableConvolution(nnx.Module):
    """Widens twofold, convolves each channel by itself, and narrows. It has about as many weights as attention."""

    def __init__(self, width: int, *, rngs: nnx.Rngs) -> None:
        self.expand = Conv(width, 2 * width, 1, rngs=rngs)
        self.depthwise = Conv(2 * width, 2 * width, 3, groups=2 * width, rngs=rngs)
        self.project = Conv(2 * width, width, 1, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.project(self.depthwise(layers.gelu(self.expand(x))))


class TokenMlp(nnx.Module):
    """Applies an MLP along the positions, to each channel by itself, as MLP-Mixer does."""

    def __init__(self, tokens: int, *, rngs: nnx.Rngs) -> None:
        self.mlp = layers.Mlp(tokens, 2 * tokens, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        by_channel = x.reshape(len(x), -1, x.shape[-1]).swapaxes(1, 2)
        return self.mlp(by_channel).swapaxes(1, 2).reshape(x.shape)


def _pool(x: jax.Array) -> jax.Array:
    return layers.local_average(x) - x


# Each takes the width, the number of tokens and the random streams.
MIXERS: dict[str, Callable[[int, int, nnx.Rngs], Callable[[jax.Array], jax.Array]]] = {
    "attention": lambda width, tokens, rngs: layers.SelfAttention(width, width // _HEAD_WIDTH, rngs=rngs),
    "convolution": lambda width, tokens, rngs: SeparableConvolution(width, rngs=rngs),
    "pooling": lambda width, tokens, rngs: _pool,
    "mlp": lambda width, tokens, rngs: TokenMlp(tokens, rngs=rngs),
    "identity": lambda width, tokens, rngs: identity,
}

OPTIONS = {
    "mixer": options.one_of(*MIXERS, default="attention"),
    "patch": options.multiple_of(1, default=4),
    "width": options.multiple_of(_HEAD_WIDTH, default=64),
    "depth": options.multiple_of(1, default=4),
}


class Block(nnx.Module):
    """Adds `mixer` and then `mlp` to the residual stream, each with a norm before it."""

    def __init__(self, width: int, mixer: Callable[[jax.Array], jax.Array], mlp: layers.Mlp) -> None:
        self.mixer_norm, self.mixer = LayerNorm(width), mixer
        self.mlp_norm, self.mlp = LayerNorm(width), mlp

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x + self.mixer(self.mixer_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class MetaFormer(nnx.Module):
    """Classifies by the mean over patches, after `depth` blocks. Every mixer gets the learned positions."""

    def __init__(
        self, *, mixer: str, patch: int, width: int, depth: int, num_classes: int, image_size: int, rngs: nnx.Rngs
    ) -> None:
        side = image_size // patch
        self.embed = Conv(3, width, patch, stride=patch, padding=0, rngs=rngs)
        self.positions = init.normal(rngs, (side, side, width), 0.2)
        self.norm = LayerNorm(width)
        self.head = Dense(width, num_classes, rngs=rngs)
        mlps = [layers.Mlp(width, 2 * width, rngs=rngs) for _ in range(depth)]
        # The mixers draw last, so that one seed gives all other layers the same weights whichever is chosen.
        self.blocks = Chain(Block(width, MIXERS[mixer](width, side**2, rngs), mlp) for mlp in mlps)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.blocks(self.embed(x) + self.positions[...].astype(x.dtype))
        return self.head(layers.global_average(self.norm(x)))
