"""Implements Swin-T: Liu et al., "Swin Transformer: Hierarchical Vision Transformer using Shifted Windows" (2021)."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Shaped

from arobust.models import layers, pytorch
from arobust.models.layers import LayerNorm, init

WIDTHS = (96, 192, 384, 768)
DEPTHS = (2, 2, 6, 2)
HEAD_WIDTH = 32


def _to_windows(
    x: Shaped[Array, "batch height width channels"], window: int
) -> Shaped[Array, "windows tokens channels"]:
    """Cuts a feature map into square windows, and makes each a sequence of tokens in a larger batch."""
    batch, height, width, channels = x.shape
    x = x.reshape(batch, height // window, window, width // window, window, channels)
    return x.swapaxes(2, 3).reshape(-1, window * window, channels)


def _from_windows(x: jax.Array, window: int, shape: tuple[int, ...]) -> jax.Array:
    """Undoes `_to_windows`, for a feature map of the given shape."""
    return x.reshape(shape[0], shape[1] // window, shape[2] // window, window, window, -1).swapaxes(2, 3).reshape(shape)


class WindowAttention(layers.SelfAttention):
    """Attends within square windows, after rolling the feature map by `shift` pixels.

    In the form for 32 px (`small`), all heads share one table of relative position biases.
    """

    def __init__(self, width: int, window: int, shift: int, *, small: bool, rngs: nnx.Rngs) -> None:
        heads, scheme = width // HEAD_WIDTH, init.pytorch_default if small else init.gaussian(0.02)
        super().__init__(width, heads, qkv_bias=not small, init=scheme, rngs=rngs)
        self.position = layers.RelativeBias(window, 1 if small else heads, 1.0 if small else 0.02, rngs=rngs)
        self.window, self.shift = window, shift
        self.mask_value = -np.inf if small else -100.0

    def __call__(self, x: jax.Array, bias: jax.Array | None = None) -> jax.Array:
        bias = self.position()
        if self.shift:
            x, bias = jnp.roll(x, -self.shift, (1, 2)), bias + self._wrap_mask(x.shape)
        x = _from_windows(super().__call__(_to_windows(x, self.window), bias), self.window, x.shape)
        return jnp.roll(x, self.shift, (1, 2)) if self.shift else x

    def _wrap_mask(self, shape: tuple[int, ...]) -> jax.Array:
        """Returns a bias that blocks attention between pixels that the roll brought together from opposite edges."""
        rows, columns = (jnp.arange(side) >= side - self.shift for side in shape[1:3])
        regions = _to_windows((2 * rows[:, None] + columns)[None, :, :, None], self.window)
        mask = jnp.where(regions == regions.swapaxes(1, 2), 0.0, self.mask_value)
        return jnp.tile(mask[:, None], (shape[0], 1, 1, 1))


class PatchMerging(nnx.Module):
    """Halves a feature map's sides and doubles its channels, by projecting each 2x2 square."""

    def __init__(self, inputs: int, *, rngs: nnx.Rngs) -> None:
        self.norm = LayerNorm(4 * inputs)
        self.reduction = layers.Dense(4 * inputs, 2 * inputs, bias=False, init=init.gaussian(0.02), rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        batch, height, width, _ = x.shape
        x = x.reshape(batch, height // 2, 2, width // 2, 2, -1).transpose(0, 1, 3, 4, 2, 5)
        return self.reduction(self.norm(x.reshape(batch, height // 2, width // 2, -1)))


def _embedding(stage: int, *, small: bool, rngs: nnx.Rngs) -> nnx.Module:
    """Builds the layer that opens a stage, and sets its resolution and width."""
    inputs, width = (3, *WIDTHS)[stage], WIDTHS[stage]
    if small:
        patch = (2, 1, 2, 2)[stage]
        return layers.Conv(inputs, width, patch, stride=patch, padding=0, rngs=rngs)
    if stage == 0:
        return layers.Chain([layers.Conv(inputs, width, 4, stride=4, padding=0, rngs=rngs), LayerNorm(width)])
    return PatchMerging(inputs, rngs=rngs)


class Swin(nnx.Module):
    """Classifies with Swin-T. Its windows are 7x7, or 4x4 in the form for 32 px (`small`)."""

    def __init__(self, *, small: bool, num_classes: int, image_size: int, rngs: nnx.Rngs) -> None:
        window, scheme = (4, init.pytorch_default) if small else (7, init.gaussian(0.02))
        rates = layers.rising_rates(0.0 if small else 0.1, sum(DEPTHS))
        self.small, self.stages = small, layers.Chain()
        for stage, (width, depth) in enumerate(zip(WIDTHS, DEPTHS, strict=True)):
            # The original does not shift a map that is a single window. The source for 32 px does.
            shift = window // 2 if small or image_size // (4 << stage) > window else 0
            blocks = [
                layers.TransformerBlock(
                    width,
                    WindowAttention(width, window, shift if index % 2 else 0, small=small, rngs=rngs),
                    layers.Mlp(width, 4 * width, init=scheme, rngs=rngs),
                    drop=layers.DropPath(next(rates), rngs=rngs),
                )
                for index in range(depth)
            ]
            self.stages.append(layers.Level(_embedding(stage, small=small, rngs=rngs), blocks))
        self.norm = LayerNorm(WIDTHS[-1])
        self.head = layers.Dense(WIDTHS[-1], num_classes, init=scheme, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.stages(x)
        return self.head(self.norm(layers.global_average(x)) if self.small else layers.global_average(self.norm(x)))


swin_t = partial(Swin, small=False)
swin_t_cifar = partial(Swin, small=True)

PYTORCH_NAMES: pytorch.Renames = (
    (r"^stages\.0\.embed\.0", "patch_embed.proj"),
    (r"^stages\.0\.embed\.1", "patch_embed.norm"),
    (r"^stages", "layers"),
    (r"\.embed", ".downsample"),
    (r"position\.table", "relative_position_bias_table"),
    (r"^head", "head.fc"),
    *pytorch.TIMM_BLOCK_NAMES,
)
