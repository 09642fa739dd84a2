"""Implements WideResNet: Zagoruyko and Komodakis, "Wide Residual Networks" (2016)."""

from functools import partial

import jax
from flax import nnx

from arobust.models import layers, preactresnet, resnet
from arobust.models.layers import Chain, NormConv
from arobust.models.layers.init import he_out, pytorch_default
from arobust.models.options import Option, is_whole

OPTIONS = {
    "depth": Option(28, "10, 16, 22 or any other 6n + 4", lambda n: is_whole(n) and n >= 10 and n % 6 == 4),
    "width": Option(10, "a whole number from 1", lambda n: is_whole(n) and n >= 1),
}


def stage_sizes(depth: int, width: int) -> tuple[list[int], list[int]]:
    """Returns the numbers of blocks, and of channels, in the three stages of WRN-`depth`-`width`."""
    return [(depth - 4) // 6] * 3, [16 * width, 32 * width, 64 * width]


def _dropout_block(inputs: int, outputs: int, stride: int, *, rngs: nnx.Rngs) -> preactresnet.Block:
    conv = partial(NormConv, bias=True, rngs=rngs)
    branch = Chain([conv(inputs, outputs, 3, stride=stride), conv(outputs, outputs, 3, dropout=0.5)])
    return preactresnet.Block(branch, preactresnet.projection(inputs, outputs, stride, bias=True, rngs=rngs), raw=True)


class WideResNet(nnx.Module):
    """Classifies with a WideResNet of `depth` layers and widening factor `width`.

    `papers` selects the paper's form, which has biases, dropout, and shortcuts that read a block's input before its
    norm. Otherwise it is the usual baseline of robustness work.
    """

    def __init__(
        self, depth: int, width: int = 10, *, papers: bool, num_classes: int, image_size: int, rngs: nnx.Rngs
    ) -> None:
        depths, widths = stage_sizes(depth, width)
        block = partial(_dropout_block) if papers else partial(preactresnet.basic_block, init=he_out)
        self.stem = layers.Conv(3, 16, 3, bias=papers, init=pytorch_default if papers else he_out, rngs=rngs)
        self.stages = resnet.stages(depths, widths, 16, partial(block, rngs=rngs))
        self.norm = layers.BatchNorm(widths[-1])
        self.head = layers.Dense(widths[-1], num_classes, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.head(layers.global_average(layers.relu(self.norm(self.stages(self.stem(x))))))


wrn_cifar = partial(WideResNet, papers=False)
wrn28_10_cifar = partial(WideResNet, 28, papers=False)
wrn34_10_cifar = partial(WideResNet, 34, papers=False)
wrn40_10_cifar = partial(WideResNet, 40, papers=True)
# At 224 px it is ResNet-50 with bottlenecks twice as wide inside.
wide_resnet50 = partial(resnet.ResNet, (3, 4, 6, 3), partial(resnet.bottleneck_branch, narrowing=2))
