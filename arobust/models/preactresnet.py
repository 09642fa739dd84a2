"""Implements PreActResNet: He et al., "Identity Mappings in Deep Residual Networks" (2016)."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
from flax import nnx

from arobust.models import layers, options, pytorch, resnet
from arobust.models.layers import Chain, Conv, NormConv
from arobust.models.layers.init import Scheme, gaussian, he_out, pytorch_default


class Block(nnx.Module):
    """Adds the result of `branch`, a chain of `NormConv`, to its input.

    A `shortcut` convolution reads the input after the branch's first norm and ReLU, or before them if `raw`.
    """

    def __init__(self, branch: Chain, shortcut: Conv | None, *, raw: bool = False) -> None:
        self.branch, self.shortcut, self.raw = branch, shortcut, raw

    def __call__(self, x: jax.Array) -> jax.Array:
        activated = self.branch[0].activate(x)
        y = layers.apply_activated(self.branch, activated)
        return y + (x if self.shortcut is None else self.shortcut(x if self.raw else activated))


class RawBlock(nnx.Module):
    """Adds the result of `branch` to its input, which passes through `shortcut`, if any, without a norm.

    The shortcut has another parameter path than a `Block`'s, so that the weights of one do not fit the other.
    """

    def __init__(self, branch: Chain, shortcut: Conv | None) -> None:
        self.branch, self.raw_shortcut = branch, shortcut

    def __call__(self, x: jax.Array) -> jax.Array:
        y = layers.apply_activated(self.branch, self.branch[0].activate(x))
        return y + (x if self.raw_shortcut is None else self.raw_shortcut(x))


def projection(
    inputs: int, outputs: int, stride: int, *, bias: bool = False, init: Scheme = pytorch_default, rngs: nnx.Rngs
) -> Conv | None:
    """Returns the 1x1 convolution for a block's shortcut, or None if the block keeps its input's shape."""
    if stride == 1 and inputs == outputs:
        return None
    return Conv(inputs, outputs, 1, stride=stride, bias=bias, init=init, rngs=rngs)


def basic_block(inputs: int, outputs: int, stride: int, *, init: Scheme, rngs: nnx.Rngs) -> Block:
    conv = partial(NormConv, init=init, rngs=rngs)
    branch = Chain([conv(inputs, outputs, 3, stride=stride), conv(outputs, outputs, 3)])
    return Block(branch, projection(inputs, outputs, stride, init=init, rngs=rngs))


def bottleneck_block(inputs: int, outputs: int, stride: int, *, init: Scheme, rngs: nnx.Rngs) -> Block:
    conv, inner = partial(NormConv, init=init, rngs=rngs), outputs // 4
    branch = Chain([conv(inputs, inner, 1), conv(inner, inner, 3, stride=stride), conv(inner, outputs, 1)])
    return Block(branch, projection(inputs, outputs, stride, init=init, rngs=rngs))


class PreActResNet(nnx.Module):
    """Classifies with stages of `depths` blocks. The form for 32 px (`small`) has a 3x3 stem and no max pooling."""

    def __init__(
        self,
        depths: tuple[int, ...],
        block: Callable[..., nnx.Module] = bottleneck_block,
        widths: tuple[int, ...] = resnet.BOTTLENECK_WIDTHS,
        *,
        small: bool,
        final_norm: bool = True,
        stem_width: int = 64,
        num_classes: int,
        image_size: int,
        rngs: nnx.Rngs,
    ) -> None:
        init, head_init = (pytorch_default, pytorch_default) if small else (he_out, gaussian(0.01))
        self.small = small
        self.stem = Conv(3, stem_width, 3 if small else 7, stride=1 if small else 2, bias=False, init=init, rngs=rngs)
        self.stages = resnet.stages(depths, widths, stem_width, partial(block, init=init, rngs=rngs))
        self.norm = layers.BatchNorm(widths[-1]) if final_norm else None
        self.head = layers.Dense(widths[-1], num_classes, init=head_init, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.stem(x)
        x = self.stages(x if self.small else layers.max_pool(x, 3, 2, 1))
        return self.head(layers.global_average(x if self.norm is None else layers.relu(self.norm(x))))


def has_raw_shortcuts(options: Mapping[str, Any]) -> bool:
    """Returns whether these options give raw shortcuts. Those of a network without such options are activated."""
    return options.get("shortcut") == "raw" or (options.get("shortcut") == "auto" and not options["final_norm"])


def preactresnet_cifar(*, depth: int, width: float, final_norm: bool, shortcut: str, **arguments: Any) -> PreActResNet:
    """Builds a PreActResNet for 32 px of `depth` layers, with `width` times the usual number of channels.

    Its shortcut convolutions read a block's "raw" input, or the "activated" one. "auto" chooses as RobustBench's
    entries do, whose shortcuts are raw when there is no final norm, and activated otherwise.
    """
    size, is_raw = resnet.size_of(depth, width), has_raw_shortcuts({"shortcut": shortcut, "final_norm": final_norm})

    def block(*shape: int, init: Scheme, rngs: nnx.Rngs) -> nnx.Module:
        usual = (bottleneck_block if size.has_bottlenecks else basic_block)(*shape, init=init, rngs=rngs)
        return RawBlock(usual.branch, usual.shortcut) if is_raw else usual

    return PreActResNet(
        size.depths, block, size.widths, small=True, final_norm=final_norm, stem_width=size.stem_width, **arguments
    )


OPTIONS = resnet.OPTIONS | {
    "final_norm": options.switch(default=True),
    "shortcut": options.one_of("auto", "activated", "raw", default="auto"),
}

preactresnet50 = partial(PreActResNet, (3, 4, 6, 3), small=False)
# The paper's source has no norm after the last block. The usual PreActResNet-18 of robustness work has one.
preactresnet50_cifar = partial(PreActResNet, (3, 4, 6, 3), small=True, final_norm=False)
preactresnet18_cifar = partial(PreActResNet, (2, 2, 2, 2), basic_block, resnet.BASIC_WIDTHS, small=True)

PYTORCH_NAMES: pytorch.Renames = (
    (r"^stem", "stem.conv"),
    (r"^(stages\.\d)", r"\1.blocks"),
    (r"branch\.(\d)\.(conv|norm)", lambda match: f"{match[2]}{int(match[1]) + 1}"),
    (r"shortcut", "downsample.conv"),
    (r"^head", "head.fc"),
)
