"""ResNet: He et al., "Deep Residual Learning for Image Recognition" (2016)."""

from functools import partial

import jax
from flax import nnx

from arobust.models import layers
from arobust.models.layers import ConvNorm


class Bottleneck(nnx.Module):
    def __init__(self, inputs: int, inner: int, outputs: int, stride: int, *, rngs: nnx.Rngs) -> None:
        self.branch = nnx.Sequential(
            ConvNorm(inputs, inner, 1, activation=jax.nn.relu, rngs=rngs),
            ConvNorm(inner, inner, 3, stride=stride, activation=jax.nn.relu, rngs=rngs),
            ConvNorm(inner, outputs, 1, rngs=rngs),
        )
        reshapes = stride != 1 or inputs != outputs
        self.shortcut = ConvNorm(inputs, outputs, 1, stride=stride, rngs=rngs) if reshapes else None

    def __call__(self, x: jax.Array) -> jax.Array:
        return jax.nn.relu(self.branch(x) + (x if self.shortcut is None else self.shortcut(x)))


class ResNet(nnx.Module):
    def __init__(self, depths: tuple[int, ...], *, num_classes: int, image_size: int, rngs: nnx.Rngs) -> None:
        self.stem = ConvNorm(3, 64, 3, activation=jax.nn.relu, rngs=rngs)
        self.blocks = nnx.List()
        width = 64
        for stage, depth in enumerate(depths):
            for index in range(depth):
                stride = 2 if stage > 0 and index == 0 else 1
                self.blocks.append(Bottleneck(width, 64 << stage, 256 << stage, stride, rngs=rngs))
                width = 256 << stage
        self.head = layers.Dense(width, num_classes, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return self.head(layers.global_average(x))


resnet50_cifar = partial(ResNet, (3, 4, 6, 3))
