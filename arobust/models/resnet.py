"""Implements ResNet: He et al., "Deep Residual Learning for Image Recognition" (2016), and ResNeXt.

A bottleneck has its stride on the 3x3 convolution, as in torchvision. The stem, the stages and the block also serve
WideResNet, PreActResNet, DenseNet and BoTNet.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
from flax import nnx

from arobust.models import layers, options, pytorch
from arobust.models.layers import Chain, ConvNorm
from arobust.models.layers.init import Scheme, he_out, pytorch_default

BASIC_WIDTHS = (64, 128, 256, 512)
BOTTLENECK_WIDTHS = (256, 512, 1024, 2048)
# The number of blocks in each stage, by the number of layers.
BASIC_DEPTHS = {10: (1, 1, 1, 1), 18: (2, 2, 2, 2), 34: (3, 4, 6, 3)}
BOTTLENECK_DEPTHS = {50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}
OPTIONS = {"depth": options.one_of(*BASIC_DEPTHS, *BOTTLENECK_DEPTHS, default=18), "width": options.factor_on(64)}


class Size(NamedTuple):
    """Holds the channels of the stem, the blocks and channels of each stage, and the kind of block."""

    stem_width: int
    depths: tuple[int, ...]
    widths: tuple[int, ...]
    has_bottlenecks: bool


def size_of(depth: int, width: float) -> Size:
    """Returns the size of a network of `depth` layers, with `width` times the usual number of channels throughout."""
    has_bottlenecks = depth in BOTTLENECK_DEPTHS
    widths = tuple(round(usual * width) for usual in (BOTTLENECK_WIDTHS if has_bottlenecks else BASIC_WIDTHS))
    return Size(round(64 * width), (BASIC_DEPTHS | BOTTLENECK_DEPTHS)[depth], widths, has_bottlenecks)


class Stem(ConvNorm):
    """Applies the first convolution. At size 7 it is ImageNet's stem, whose stride and pooling divide each side by 4.

    At a smaller size it keeps the image's resolution.
    """

    def __init__(self, size: int, *, width: int = 64, init: Scheme = pytorch_default, rngs: nnx.Rngs) -> None:
        self.pools = size == 7
        super().__init__(3, width, size, stride=2 if self.pools else 1, activation=layers.relu, init=init, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = super().__call__(x)
        return layers.max_pool(x, 3, 2, 1) if self.pools else x


def stages(depths: Sequence[int], widths: Sequence[int], inputs: int, block: Callable[..., nnx.Module]) -> Chain:
    """Builds a chain of `block(inputs, outputs, stride)` for each stage. All but the first start with a stride of 2."""
    built = Chain()
    for stage, (depth, width) in enumerate(zip(depths, widths, strict=True)):
        first = block(inputs, width, 2 if stage else 1)
        built.append(Chain([first, *(block(width, width, 1) for _ in range(1, depth))]))
        inputs = width
    return built


class Block(nnx.Module):
    """Adds the result of `branch` to its input, which passes through a 1x1 convolution if their shapes differ."""

    def __init__(
        self,
        branch: Chain,
        inputs: int,
        outputs: int,
        stride: int,
        *,
        shortcut_bias: bool = False,
        init: Scheme = pytorch_default,
        rngs: nnx.Rngs,
    ) -> None:
        self.branch = branch
        project = partial(ConvNorm, inputs, outputs, 1, stride=stride, bias=shortcut_bias, init=init, rngs=rngs)
        self.shortcut = project() if stride != 1 or inputs != outputs else None

    def __call__(self, x: jax.Array) -> jax.Array:
        return layers.relu(self.branch(x) + (x if self.shortcut is None else self.shortcut(x)))


def basic_branch(inputs: int, outputs: int, stride: int, *, init: Scheme, rngs: nnx.Rngs) -> Chain:
    """Builds the residual branch of ResNet-18, which has two 3x3 convolutions."""
    conv = partial(ConvNorm, init=init, rngs=rngs)
    return Chain([conv(inputs, outputs, 3, stride=stride, activation=layers.relu), conv(outputs, outputs, 3)])


def bottleneck_branch(
    inputs: int, outputs: int, stride: int, *, narrowing: int = 4, groups: int = 1, init: Scheme, rngs: nnx.Rngs
) -> Chain:
    """Builds a branch of 1x1, 3x3 and 1x1 convolutions, which has `outputs / narrowing` channels inside."""
    conv, inner = partial(ConvNorm, init=init, rngs=rngs), outputs // narrowing
    return Chain(
        [
            conv(inputs, inner, 1, activation=layers.relu),
            conv(inner, inner, 3, stride=stride, groups=groups, activation=layers.relu),
            conv(inner, outputs, 1),
        ]
    )


class ResNet(nnx.Module):
    """Classifies with a stem and stages of `depths` blocks, whose residual branches `branch` builds."""

    def __init__(
        self,
        depths: tuple[int, ...],
        branch: Callable[..., Chain] = bottleneck_branch,
        widths: tuple[int, ...] = BOTTLENECK_WIDTHS,
        *,
        stem_size: int = 7,
        stem_width: int = 64,
        num_classes: int,
        image_size: int,
        rngs: nnx.Rngs,
    ) -> None:
        init = he_out if stem_size == 7 else pytorch_default

        def block(*shape: int) -> Block:
            return Block(branch(*shape, init=init, rngs=rngs), *shape, init=init, rngs=rngs)

        self.stem = Stem(stem_size, width=stem_width, init=init, rngs=rngs)
        self.stages = stages(depths, widths, stem_width, block)
        self.head = layers.Dense(widths[-1], num_classes, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.head(layers.global_average(self.stages(self.stem(x))))


def resnet_cifar(*, depth: int, width: float, **arguments: Any) -> ResNet:
    """Builds a ResNet for 32 px of `depth` layers, with `width` times the usual number of channels."""
    size = size_of(depth, width)
    branch = bottleneck_branch if size.has_bottlenecks else basic_branch
    return ResNet(size.depths, branch, size.widths, stem_size=3, stem_width=size.stem_width, **arguments)


resnet18 = partial(ResNet, (2, 2, 2, 2), basic_branch, BASIC_WIDTHS)
resnet50 = partial(ResNet, (3, 4, 6, 3))
resnet101 = partial(ResNet, (3, 4, 23, 3))
resnet18_cifar = partial(resnet18, stem_size=3)
resnet50_cifar = partial(resnet50, stem_size=3)
# ResNeXt's bottlenecks are twice as wide inside, with a grouped 3x3 convolution: Xie et al., "Aggregated Residual
# Transformations for Deep Neural Networks" (2017).
_wide_branch = partial(bottleneck_branch, narrowing=2)
resnext50 = partial(ResNet, (3, 4, 6, 3), partial(_wide_branch, groups=32))
resnext29_cifar = partial(ResNet, (3, 3, 3), partial(_wide_branch, groups=2), (256, 512, 1024), stem_size=1)

PYTORCH_NAMES: pytorch.Renames = (
    (r"^stem\.conv", "conv1"),
    (r"^stem\.norm", "bn1"),
    (r"^stages\.(\d)", lambda match: f"layer{int(match[1]) + 1}"),
    *pytorch.RESNET_BRANCH_NAMES,
    (r"shortcut\.conv", "downsample.0"),
    (r"shortcut\.norm", "downsample.1"),
    (r"^head", "fc"),
)
