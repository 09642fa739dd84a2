"""Implements BoTNet-50: Srinivas et al., "Bottleneck Transformers for Visual Recognition" (2021).

It is a ResNet-50 whose last stage has attention in place of its 3x3 convolutions. The details follow the PyTorch source
that the paper used.
"""

from functools import partial

import jax
from flax import nnx

from arobust.kernels.products import contract
from arobust.models import layers, resnet
from arobust.models.layers import Chain, ConvNorm, init

HEADS = 4


class Attention(nnx.Module):
    """Applies self-attention with learned positions, then batch norm and ReLU.

    It has no output projection, and does not scale its logits. With a stride of 2 it averages each 2x2 square of the
    attention's result.
    """

    def __init__(self, width: int, side: int, stride: int, *, rngs: nnx.Rngs) -> None:
        self.qkv = layers.Dense(width, 3 * width, rngs=rngs)
        self.rows = init.normal(rngs, (side, 1, width), 1.0)
        self.columns = init.normal(rngs, (1, side, width), 1.0)
        self.norm = layers.BatchNorm(width)
        self.stride = stride

    def __call__(self, x: jax.Array) -> jax.Array:
        queries, keys, values = (layers.split_heads(part, HEADS) for part in layers.split_channels(self.qkv(x), 3))
        positions = layers.split_heads((self.rows[...] + self.columns[...])[None], HEADS)[0]
        # The source computes position_i . query_j, where Srinivas et al. have query_i . position_j.
        bias = contract("hid,bhjd->bhij", positions.astype(x.dtype), queries, unrounded=True)
        x = layers.merge_heads(layers.attend(queries, keys, values, scale=1.0, bias=bias)).reshape(x.shape)
        return layers.relu(self.norm(layers.halve(x) if self.stride == 2 else x))


class BoTNet(nnx.Module):
    """Classifies with BoTNet-50. `stem_size` is the first kernel's side: 7 for ImageNet's stem, or 3 for CIFAR's."""

    def __init__(self, *, stem_size: int, num_classes: int, image_size: int, rngs: nnx.Rngs) -> None:
        last_width, last_side = resnet.BOTTLENECK_WIDTHS[-1], image_size // (32 if stem_size == 7 else 8)

        def block(inputs: int, outputs: int, stride: int) -> resnet.Block:
            if outputs == last_width:
                narrow = ConvNorm(inputs, outputs // 4, 1, activation=layers.relu, rngs=rngs)
                attention = Attention(outputs // 4, last_side * stride, stride, rngs=rngs)
                branch = Chain([narrow, attention, ConvNorm(outputs // 4, outputs, 1, rngs=rngs)])
            else:
                branch = resnet.bottleneck_branch(inputs, outputs, stride, init=init.pytorch_default, rngs=rngs)
            return resnet.Block(branch, inputs, outputs, stride, shortcut_bias=True, rngs=rngs)

        self.stem = resnet.Stem(stem_size, rngs=rngs)
        self.stages = resnet.stages((3, 4, 6, 3), resnet.BOTTLENECK_WIDTHS, 64, block)
        self.dropout = layers.Dropout(0.3, rngs=rngs)
        self.head = layers.Dense(last_width, num_classes, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.head(self.dropout(layers.global_average(self.stages(self.stem(x)))))


botnet50_cifar = partial(BoTNet, stem_size=3)
# This has ImageNet's stem. The paper's parameter count implies CIFAR's, which costs twenty times as much at 224 px.
botnet50 = partial(BoTNet, stem_size=7)
