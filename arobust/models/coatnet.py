"""Implements CoAtNet: Dai et al., "CoAtNet: Marrying Convolution and Attention" (2021).

This is the community version that the paper used.
"""

from functools import partial

import jax
from flax import nnx

from arobust.models import layers
from arobust.models.layers import Chain, ConvNorm, Dense, LayerNorm

WIDTHS = (64, 96, 192, 384, 768)
HEADS, HEAD_WIDTH = 8, 32


class SqueezeExcite(nnx.Module):
    """Scales each channel by a gate that it computes from the feature map's global average."""

    def __init__(self, width: int, hidden: int, *, rngs: nnx.Rngs) -> None:
        self.squeeze = Dense(width, hidden, bias=False, rngs=rngs)
        self.excite = Dense(hidden, width, bias=False, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return x * jax.nn.sigmoid(self.excite(layers.gelu(self.squeeze(layers.global_average(x)))))[:, None, None]


class ConvUnit(nnx.Module):
    """Applies an MBConv block. One that adds channels also halves the map's sides, in its first 1x1 convolution."""

    def __init__(self, inputs: int, outputs: int, *, rngs: nnx.Rngs) -> None:
        hidden, halves = 4 * inputs, inputs != outputs
        self.branch = Chain(
            [
                layers.BatchNorm(inputs),
                ConvNorm(inputs, hidden, 1, stride=2 if halves else 1, activation=layers.gelu, rngs=rngs),
                ConvNorm(hidden, hidden, 3, groups=hidden, activation=layers.gelu, rngs=rngs),
                SqueezeExcite(hidden, inputs // 4, rngs=rngs),
                ConvNorm(hidden, outputs, 1, rngs=rngs),
            ]
        )
        self.shortcut = layers.Conv(inputs, outputs, 1, bias=False, rngs=rngs) if halves else None

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.branch(x) + (x if self.shortcut is None else self.shortcut(layers.max_pool(x, 3, 2, 1)))


class AttentionUnit(nnx.Module):
    """Applies a transformer block with relative position biases, and returns a feature map of side `side`.

    One that adds channels first halves the map's sides by max pooling.
    """

    def __init__(self, inputs: int, outputs: int, *, side: int, rngs: nnx.Rngs) -> None:
        self.shortcut = layers.Conv(inputs, outputs, 1, bias=False, rngs=rngs) if inputs != outputs else None
        self.attention_norm = LayerNorm(inputs)
        self.attention = layers.SelfAttention(
            inputs, HEADS, head_width=HEAD_WIDTH, outputs=outputs, qkv_bias=False, rngs=rngs
        )
        self.position = layers.RelativeBias(side, HEADS, 0.0, rngs=rngs)
        self.mlp_norm = LayerNorm(outputs)
        self.mlp = layers.Mlp(outputs, 4 * inputs, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        residual = x
        if self.shortcut is not None:
            x = layers.max_pool(x, 3, 2, 1)
            residual = self.shortcut(x)
        x = residual + self.attention(self.attention_norm(x), self.position())
        return x + self.mlp(self.mlp_norm(x))


class CoAtNet(nnx.Module):
    """Classifies with two stages of convolutions and two of attention. `depths` counts the blocks of each."""

    def __init__(self, depths: tuple[int, ...], *, num_classes: int, image_size: int, rngs: nnx.Rngs) -> None:
        conv = partial(ConvNorm, outputs=WIDTHS[0], size=3, activation=layers.gelu, rngs=rngs)
        self.stem = Chain([conv(3, stride=2), conv(WIDTHS[0])])
        self.stages = Chain()
        for stage, depth in enumerate(depths):
            unit = partial(ConvUnit) if stage < 2 else partial(AttentionUnit, side=image_size // (4 << stage))
            inputs, width = WIDTHS[stage : stage + 2]
            self.stages.append(Chain(unit(width if index else inputs, width, rngs=rngs) for index in range(depth)))
        self.head = Dense(WIDTHS[-1], num_classes, bias=False, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.head(layers.global_average(self.stages(self.stem(x))))


coatnet0_cifar = partial(CoAtNet, (2, 3, 5, 2))
coatnet1 = partial(CoAtNet, (2, 6, 14, 2))
