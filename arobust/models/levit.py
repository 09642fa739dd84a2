"""Implements LeViT: Graham et al., "LeViT: a Vision Transformer in ConvNet's Clothing" (2021).

It has no distillation head.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from arobust.models import layers, pytorch
from arobust.models.layers import Chain, ConvNorm, init

HEADS = (4, 6, 8)
_dense_norm = partial(ConvNorm, size=1)


class Attention(nnx.Module):
    """Attends over a feature map of side `side`, with a learned bias for each pair of row and column distances.

    If `inputs` and `outputs` differ, it also halves the map's sides: only pixels in even rows and columns are queries.
    """

    def __init__(self, inputs: int, outputs: int, heads: int, key_width: int, side: int, *, rngs: nnx.Rngs) -> None:
        shrinks = inputs != outputs
        value_width = (4 if shrinks else 2) * key_width
        self.heads, self.key_width = heads, key_width
        self.query = _dense_norm(inputs, heads * key_width, stride=2, rngs=rngs) if shrinks else None
        self.joint = _dense_norm(inputs, heads * ((1 if shrinks else 2) * key_width + value_width), rngs=rngs)
        self.distance_bias = init.constant((heads, side * side))
        self.output = _dense_norm(heads * value_width, outputs, norm_scale=1.0 if shrinks else 0.0, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        side, stride = x.shape[1], 1 if self.query is None else 2
        joint = layers.split_heads(self.joint(x), self.heads)
        if self.query is None:
            queries, keys, values = jnp.split(joint, [self.key_width, 2 * self.key_width], axis=-1)
        else:
            queries = layers.split_heads(self.query(x), self.heads)
            keys, values = jnp.split(joint, [self.key_width], axis=-1)
        rows, columns = np.abs(layers.offsets(side, stride))
        mixed = layers.attend(queries, keys, values, bias=self.distance_bias[...][:, rows * side + columns])
        mixed = layers.merge_heads(mixed).reshape(*x[:, ::stride, ::stride].shape[:3], -1)
        return self.output(jax.nn.hard_swish(mixed))


class Block(nnx.Module):
    """Applies attention and an MLP. Attention that halves the feature map has no residual connection."""

    def __init__(self, inputs: int, outputs: int, heads: int, key_width: int, side: int, *, rngs: nnx.Rngs) -> None:
        self.attention = Attention(inputs, outputs, heads, key_width, side, rngs=rngs)
        expand = _dense_norm(outputs, 2 * outputs, activation=jax.nn.hard_swish, rngs=rngs)
        self.mlp = Chain([expand, _dense_norm(2 * outputs, outputs, norm_scale=0.0, rngs=rngs)])

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x + self.attention(x) if self.attention.query is None else self.attention(x)
        return x + self.mlp(x)


class LeViT(nnx.Module):
    """Classifies with a stem of four convolutions and three stages of attention."""

    def __init__(
        self,
        stem_strides: tuple[int, ...],
        widths: tuple[int, ...],
        depths: tuple[int, ...],
        key_width: int,
        *,
        num_classes: int,
        image_size: int,
        rngs: nnx.Rngs,
    ) -> None:
        embed, inputs, side = Chain(), 3, image_size
        for index, stride in enumerate(stem_strides):
            width, activation = widths[0] >> (3 - index), jax.nn.hard_swish if index < 3 else None
            embed.append(ConvNorm(inputs, width, 3, stride=stride, activation=activation, rngs=rngs))
            inputs, side = width, -(-side // stride)
        block, self.stages = partial(Block, key_width=key_width, rngs=rngs), Chain()
        for width, depth, heads in zip(widths, depths, HEADS, strict=True):
            entrance: nnx.Module = embed
            if self.stages:
                entrance, side = block(inputs, width, inputs // key_width, side=side), -(-side // 2)
            self.stages.append(layers.Level(entrance, [block(width, width, heads, side=side) for _ in range(depth)]))
            inputs = width
        self.norm = layers.BatchNorm(widths[-1])
        self.head = layers.Dense(widths[-1], num_classes, init=init.gaussian(0.02), rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.head(self.norm(layers.global_average(self.stages(x))))


levit256 = partial(LeViT, (2, 2, 2, 2), (256, 384, 512), (4, 4, 4), 32)
# No published LeViT has the paper's parameter count at 32 px. This is LeViT-128S, with strides of our choosing.
levit128s_cifar = partial(LeViT, (1, 1, 2, 2), (128, 256, 384), (2, 3, 4), 16)

PYTORCH_NAMES: pytorch.Renames = (
    (r"\.conv\.", ".linear."),
    (r"\.norm\.", ".bn."),
    (r"^stages\.0\.embed\.(\d)", lambda match: f"stem.conv{int(match[1]) + 1}"),
    (r"embed\.attention\.joint", "downsample.attn_downsample.kv"),
    (r"embed\.attention", "downsample.attn_downsample"),
    (r"\.embed", ".downsample"),
    (r"\.attention", ".attn"),
    (r"joint", "qkv"),
    (r"query", "q.ln"),
    (r"output", "proj.ln"),
    (r"distance_bias", "attention_biases"),
    (r"mlp\.(\d)", lambda match: f"mlp.ln{int(match[1]) + 1}"),
    (r"^head", "head.linear"),
    (r"^norm", "head.bn"),
)
