"""Implements DenseNet-BC: Huang et al., "Densely Connected Convolutional Networks" (2017)."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx

from arobust.models import layers, pytorch, resnet
from arobust.models.layers import Chain, NormConv
from arobust.models.layers.init import Scheme, he_in, pytorch_default, zero_bias


class DenseLayer(layers.HasFastPath):
    """Computes `growth` new channels, and puts them after those of its input, or before them if `new_first`."""

    def __init__(self, inputs: int, growth: int, *, new_first: bool, init: Scheme, rngs: nnx.Rngs) -> None:
        conv = partial(NormConv, init=init, rngs=rngs)
        self.branch = Chain([conv(inputs, 4 * growth, 1), conv(4 * growth, growth, 3)])
        self.new_first = new_first

    def __call__(self, x: jax.Array) -> jax.Array:
        new = layers.apply_activated(self.branch, self.branch[0].activate(x))
        x = jnp.concatenate([new, x] if self.new_first else [x, new], axis=-1)
        # Without the fence, XLA fuses the concatenations, and each layer's code repeats that of all later ones.
        return layers.fence(x, self.branch[0].norm.scale[...]) if self.fast_path else x


class Transition(NormConv, layers.HasFastPath):
    """Narrows the feature map by a 1x1 convolution and halves its sides, between two dense blocks."""

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.activate(x)
        # A 1x1 convolution commutes with averaging, and costs a quarter as much after it.
        return self.conv(layers.halve(x)) if self.fast_path else layers.halve(self.conv(x))


class DenseNet(nnx.Module):
    """Classifies with dense blocks of `depths` layers, each of which adds `growth` channels."""

    def __init__(
        self, depths: tuple[int, ...], growth: int, *, small: bool, num_classes: int, image_size: int, rngs: nnx.Rngs
    ) -> None:
        init, width = pytorch_default if small else he_in, 2 * growth
        self.stem = layers.Conv(3, width, 3, bias=False, rngs=rngs) if small else resnet.Stem(7, init=init, rngs=rngs)
        layer = partial(DenseLayer, growth=growth, new_first=small, init=init, rngs=rngs)
        self.stages, self.transitions = nnx.List[Chain](), nnx.List[Transition]()
        for depth in depths:
            if self.stages:
                self.transitions.append(Transition(width, width // 2, 1, init=init, rngs=rngs))
                width //= 2
            self.stages.append(Chain(layer(width + index * growth) for index in range(depth)))
            width += depth * growth
        self.norm = layers.BatchNorm(width)
        self.head = layers.Dense(width, num_classes, init=pytorch_default if small else zero_bias, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.stages[0](self.stem(x))
        for index, transition in enumerate(self.transitions):
            x = self.stages[index + 1](transition(x))
        return self.head(layers.global_average(layers.relu(self.norm(x))))


densenet201 = partial(DenseNet, (6, 12, 48, 32), 32, small=False)
densenet_cifar = partial(DenseNet, (16, 16, 16, 16), 12, small=True)

PYTORCH_NAMES: pytorch.Renames = (
    (r"^stem\.(conv|norm)", r"features.\g<1>0"),
    (r"^stages\.(\d)\.(\d+)", lambda match: f"features.denseblock{int(match[1]) + 1}.denselayer{int(match[2]) + 1}"),
    (r"branch\.(\d)\.(conv|norm)", lambda match: f"{match[2]}{int(match[1]) + 1}"),
    (r"^transitions\.(\d)", lambda match: f"features.transition{int(match[1]) + 1}"),
    (r"^norm", "features.norm5"),
    (r"^head", "classifier"),
)
