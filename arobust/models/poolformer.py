"""Implements PoolFormer: Yu et al., "MetaFormer Is Actually What You Need for Vision" (2022)."""

from functools import partial

import jax
from flax import nnx

from arobust.models import layers, pytorch
from arobust.models.layers import Conv, MapNorm, init

WIDTHS = (64, 128, 320, 512)
DROP_PATH = 0.5  # the default of the paper's source


class Block(nnx.Module):
    """Applies a transformer block that has 3x3 average pooling in place of attention."""

    def __init__(self, width: int, drop_path: float, *, rngs: nnx.Rngs) -> None:
        self.pool_norm = MapNorm(width)
        self.pool_gain = init.constant((width,), 1e-5)
        self.mlp_norm = MapNorm(width)
        self.mlp = layers.Mlp(width, 4 * width, init=init.gaussian(0.02), rngs=rngs)
        self.mlp_gain = init.constant((width,), 1e-5)
        self.drop = layers.DropPath(drop_path, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.pool_norm(x)
        x = x + self.drop(self.pool_gain[...].astype(x.dtype) * (layers.local_average(y) - y))
        return x + self.drop(self.mlp_gain[...].astype(x.dtype) * self.mlp(self.mlp_norm(x)))


class PoolFormer(nnx.Module):
    """Classifies with four stages of `depths` blocks. `stem` is the first convolution's size, stride and padding."""

    def __init__(
        self, depths: tuple[int, ...], stem: tuple[int, int, int], *, num_classes: int, image_size: int, rngs: nnx.Rngs
    ) -> None:
        rates, self.stages = layers.rising_rates(DROP_PATH, sum(depths)), layers.Chain()
        for index, (depth, inputs, width) in enumerate(zip(depths, (3, *WIDTHS), WIDTHS, strict=False)):
            size, stride, padding = (3, 2, 1) if index else stem
            embed = Conv(inputs, width, size, stride=stride, padding=padding, rngs=rngs)
            self.stages.append(layers.Level(embed, [Block(width, next(rates), rngs=rngs) for _ in range(depth)]))
        self.norm = MapNorm(WIDTHS[-1])
        self.head = layers.Dense(WIDTHS[-1], num_classes, init=init.gaussian(0.02), rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        # timm averages before this norm, which gives a different result.
        return self.head(layers.global_average(self.norm(self.stages(x))))


poolformer_s12_cifar = partial(PoolFormer, (2, 2, 6, 2), (2, 2, 2))
# This has the published stem. The paper's parameter count implies CIFAR's, which costs four times as much at 224 px.
poolformer_s24 = partial(PoolFormer, (4, 4, 12, 4), (7, 4, 2))

PYTORCH_NAMES: pytorch.Renames = (
    (r"^stages\.0\.embed", "stem.conv"),
    (r"\.embed", ".downsample.conv"),
    (r"pool_norm", "norm1"),
    (r"pool_gain", "layer_scale1.scale"),
    (r"mlp_gain", "layer_scale2.scale"),
    (r"^head", "head.fc"),
    (r"^norm", "head.norm"),
    *pytorch.TIMM_BLOCK_NAMES,
)
