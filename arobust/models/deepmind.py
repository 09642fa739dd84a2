"""Implements DeepMind's WideResNet and PreActResNet, on which most leading CIFAR defences are built.

Gowal et al., "Uncovering the Limits of Adversarial Training against Norm-Bounded Adversarial Examples" (2020). They
differ from the usual networks in having SiLU for ReLU, and in padding a strided 3x3 convolution only after the last row
and column. The PreActResNet's shortcuts are also 3x3, and read a block's input before its norm.
"""

from collections.abc import Callable, Sequence
from functools import partial

import jax
from flax import nnx

from arobust.models import layers, options, preactresnet, resnet, wideresnet
from arobust.models.layers import Chain, Conv, NormConv
from arobust.models.layers.init import he_out


def _padding(stride: int) -> tuple[int, int]:
    """Returns the zeros before and after each axis for a 3x3 kernel. On even sizes this is JAX's "SAME"."""
    return (1, 1) if stride == 1 else (0, 1)


def _branch(inputs: int, outputs: int, stride: int, rngs: nnx.Rngs) -> Chain:
    conv = partial(NormConv, activation=jax.nn.silu, init=he_out, rngs=rngs)
    return Chain([conv(inputs, outputs, 3, stride=stride, padding=_padding(stride)), conv(outputs, outputs, 3)])


def _wide_block(inputs: int, outputs: int, stride: int, *, rngs: nnx.Rngs) -> nnx.Module:
    branch = _branch(inputs, outputs, stride, rngs)
    return preactresnet.Block(branch, preactresnet.projection(inputs, outputs, stride, init=he_out, rngs=rngs))


def _preact_block(inputs: int, outputs: int, stride: int, *, rngs: nnx.Rngs) -> nnx.Module:
    project = partial(Conv, inputs, outputs, 3, stride=stride, padding=_padding(stride), bias=False, init=he_out)
    branch = _branch(inputs, outputs, stride, rngs)
    return preactresnet.RawBlock(branch, project(rngs=rngs) if stride != 1 or inputs != outputs else None)


class DeepMindResNet(nnx.Module):
    """Classifies with a stem of `stem_width` channels, and stages of `depths` blocks that `block` builds."""

    def __init__(
        self,
        stem_width: int,
        depths: Sequence[int],
        widths: Sequence[int],
        block: Callable[..., nnx.Module],
        *,
        num_classes: int,
        rngs: nnx.Rngs,
    ) -> None:
        # It is not named `stem`, so that an export does not fit the usual WideResNet, whose shapes are the same.
        self.first_conv = Conv(3, stem_width, 3, bias=False, init=he_out, rngs=rngs)
        self.stages = resnet.stages(depths, widths, stem_width, partial(block, rngs=rngs))
        self.norm = layers.BatchNorm(widths[-1])
        self.head = layers.Dense(widths[-1], num_classes, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.head(layers.global_average(jax.nn.silu(self.norm(self.stages(self.first_conv(x))))))


def dm_wrn_cifar(*, depth: int, width: int, num_classes: int, image_size: int, rngs: nnx.Rngs) -> DeepMindResNet:
    """Builds DeepMind's WRN-`depth`-`width`."""
    return DeepMindResNet(16, *wideresnet.stage_sizes(depth, width), _wide_block, num_classes=num_classes, rngs=rngs)


def dm_preactresnet_cifar(
    *, depth: int, width: float, num_classes: int, image_size: int, rngs: nnx.Rngs
) -> DeepMindResNet:
    """Builds DeepMind's PreActResNet of `depth` layers, with `width` times the usual number of channels."""
    size = resnet.size_of(depth, width)
    return DeepMindResNet(size.stem_width, size.depths, size.widths, _preact_block, num_classes=num_classes, rngs=rngs)


# It has no form with bottlenecks.
PREACT_OPTIONS = resnet.OPTIONS | {"depth": options.one_of(*resnet.BASIC_DEPTHS, default=18)}
