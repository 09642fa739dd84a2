"""Implements DeepMind's WideResNet and PreActResNet, on which most leading CIFAR defences are built.

Gowal et al., "Uncovering the Limits of Adversarial Training against Norm-Bounded Adversarial Examples" (2020). They
differ from the usual networks in having SiLU by default, and in padding a strided 3x3 convolution only after the last
row and column. The PreActResNet's shortcuts are also 3x3, and read a block's input before its norm.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from flax import nnx

from arobust.models import layers, options, preactresnet, resnet, wideresnet
from arobust.models.layers import Chain, Conv, NormConv
from arobust.models.layers.init import he_out

_ACTIVATIONS: dict[str, Callable] = {"silu": jax.nn.silu, "relu": layers.relu}


def _padding(stride: int) -> tuple[int, int]:
    """Returns the zeros before and after each axis for a 3x3 kernel. On even sizes this is JAX's "SAME"."""
    return (1, 1) if stride == 1 else (0, 1)


def _branch(inputs: int, outputs: int, stride: int, activation: Callable, rngs: nnx.Rngs) -> Chain:
    conv = partial(NormConv, activation=activation, init=he_out, rngs=rngs)
    return Chain([conv(inputs, outputs, 3, stride=stride, padding=_padding(stride)), conv(outputs, outputs, 3)])


def _wide_block(inputs: int, outputs: int, stride: int, *, activation: Callable, rngs: nnx.Rngs) -> nnx.Module:
    branch = _branch(inputs, outputs, stride, activation, rngs)
    return preactresnet.Block(branch, preactresnet.projection(inputs, outputs, stride, init=he_out, rngs=rngs))


def _preact_block(inputs: int, outputs: int, stride: int, *, activation: Callable, rngs: nnx.Rngs) -> nnx.Module:
    project = partial(Conv, inputs, outputs, 3, stride=stride, padding=_padding(stride), bias=False, init=he_out)
    branch = _branch(inputs, outputs, stride, activation, rngs)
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
        activation: str,
        num_classes: int,
        image_size: int,
        rngs: nnx.Rngs,
    ) -> None:
        # It is not named `stem`, so that an export does not fit the usual WideResNet, whose shapes are the same.
        self.first_conv = Conv(3, stem_width, 3, bias=False, init=he_out, rngs=rngs)
        self.activation = _ACTIVATIONS[activation]
        self.stages = resnet.stages(depths, widths, stem_width, partial(block, activation=self.activation, rngs=rngs))
        self.norm = layers.BatchNorm(widths[-1])
        self.head = layers.Dense(widths[-1], num_classes, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.head(layers.global_average(self.activation(self.norm(self.stages(self.first_conv(x))))))


def dm_wrn_cifar(*, depth: int, width: int, **arguments: Any) -> DeepMindResNet:
    """Builds DeepMind's WRN-`depth`-`width`."""
    return DeepMindResNet(16, *wideresnet.stage_sizes(depth, width), _wide_block, **arguments)


def dm_preactresnet_cifar(*, depth: int, width: float, **arguments: Any) -> DeepMindResNet:
    """Builds DeepMind's PreActResNet of `depth` layers, with `width` times the usual number of channels."""
    size = resnet.size_of(depth, width)
    return DeepMindResNet(size.stem_width, size.depths, size.widths, _preact_block, **arguments)


_ACTIVATION = {"activation": options.one_of(*_ACTIVATIONS, default="silu")}
WIDE_OPTIONS = wideresnet.OPTIONS | _ACTIVATION
# It has no form with bottlenecks.
PREACT_OPTIONS = resnet.OPTIONS | _ACTIVATION | {"depth": options.one_of(*resnet.BASIC_DEPTHS, default=18)}
