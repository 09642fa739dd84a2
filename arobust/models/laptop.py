"""Implements a residual CNN that is quick to train adversarially on a CPU. It is not one of the paper's networks.

It downsamples in its first layer, because work on large feature maps is limited by memory bandwidth. Its activation is
smooth, which gives a few-step attack better gradients (Xie et al., "Smooth Adversarial Training", 2020).
"""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx

from arobust.models import layers, options

OPTIONS = {"mirror": options.switch(default=False)}


class Block(nnx.Module):
    """Adds the result of two 3x3 convolutions to its input."""

    def __init__(self, width: int, *, rngs: nnx.Rngs) -> None:
        self.first = layers.ConvNorm(width, width, 3, activation=jax.nn.silu, rngs=rngs)
        self.second = layers.ConvNorm(width, width, 3, norm_scale=0.5, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return jax.nn.silu(x + self.second(self.first(x)))


def _halving(inputs: int, outputs: int, rngs: nnx.Rngs) -> layers.ConvNorm:
    """Builds a convolution of stride 2. Its kernel's side is even, so the input gradient spends no work on padding."""
    size, padding = (4, 1) if inputs == 3 else (2, 0)
    return layers.ConvNorm(inputs, outputs, size, stride=2, padding=padding, activation=jax.nn.silu, rngs=rngs)


class LaptopCnn(nnx.Module):
    """Classifies with a stage for each of `widths`, which halves the map and then applies `depths` residual blocks.

    With `mirror`, evaluation mode averages the logits of each image and of its mirror image, at twice the cost
    (Pérez et al., "Enhancing Adversarial Robustness via Test-time Transformation Ensembling", 2021).
    """

    def __init__(
        self,
        widths: tuple[int, ...],
        depths: tuple[int, ...],
        *,
        mirror: bool,
        num_classes: int,
        image_size: int,
        rngs: nnx.Rngs,
    ) -> None:
        self.mirror = mirror
        self.deterministic = False  # Flax sets this in evaluation mode.
        self.stages = layers.Chain(
            layers.Level(_halving(inputs, width, rngs), (Block(width, rngs=rngs) for _ in range(depth)))
            for inputs, width, depth in zip((3, *widths), widths, depths, strict=False)
        )
        self.head = layers.Dense(widths[-1] * (image_size >> len(widths)) ** 2, num_classes, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        views = (x, x[:, :, ::-1]) if self.mirror and self.deterministic else (x,)
        return jnp.stack([self.head(self.stages(view).reshape(len(x), -1)) for view in views]).mean(0)

    def set_view(self, deterministic: bool | None = None) -> None:
        """Lets `nnx.view` choose the mode."""
        if deterministic is not None:
            self.deterministic = deterministic


laptop_cnn = partial(LaptopCnn, (48, 96, 192), (0, 1, 1))
