"""Converts between feature maps and sequences of tokens."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from arobust.models.layers.init import Scheme, normal, pytorch_default
from arobust.models.layers.linear import Conv


class PatchTokens(nnx.Module):
    """Turns non-overlapping patches into tokens, row by row.

    A learned class token goes in front, drawn with deviation `class_token_std`. If that is None, there is none.
    """

    def __init__(
        self,
        inputs: int,
        width: int,
        patch: int,
        class_token_std: float | None,
        *,
        init: Scheme = pytorch_default,
        rngs: nnx.Rngs,
    ) -> None:
        self.conv = Conv(inputs, width, patch, stride=patch, padding=0, init=init, rngs=rngs)
        self.class_token = None if class_token_std is None else normal(rngs, (width,), class_token_std)

    def __call__(self, x: jax.Array) -> Float[Array, "batch tokens width"]:
        x = self.conv(x)
        x = x.reshape(len(x), -1, x.shape[-1])
        if self.class_token is None:
            return x
        return jnp.concatenate([jnp.broadcast_to(self.class_token[...].astype(x.dtype), x[:, :1].shape), x], axis=1)


def add_to_patches(
    tokens: Float[Array, "batch tokens width"], layer: Callable[[jax.Array], jax.Array]
) -> Float[Array, "batch tokens width"]:
    """Lays the patch tokens out as a square feature map, and adds `layer` of that map to them.

    The class token, which comes first, is returned unchanged.
    """
    patches, side = tokens[:, 1:], math.isqrt(tokens.shape[1] - 1)
    change = layer(patches.reshape(len(tokens), side, side, -1)).reshape(patches.shape)
    return jnp.concatenate([tokens[:, :1], patches + change], axis=1)
