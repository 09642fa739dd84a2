"""Implements PVTv2: Wang et al., "PVT v2: Improved Baselines with Pyramid Vision Transformer" (2022)."""

import math
from collections import Counter
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from arobust.models import layers, pytorch
from arobust.models.layers import Conv, Dense, LayerNorm, init

WIDTHS = (64, 128, 320, 512)
MLP_RATIOS = (8, 8, 4, 4)
HEAD_WIDTH = 64
POOLED_SIDE = 7
DENSE_INIT = init.gaussian(0.02)


def _adaptive_pooling(size: int, *, distinct: bool) -> tuple[np.ndarray, np.ndarray]:
    """Returns the matrix that averages an axis into POOLED_SIDE cells, and how many cells each row stands for.

    With `distinct`, cells that cover the same pixels share one row.
    """
    cells = [(i * size // POOLED_SIDE, math.ceil((i + 1) * size / POOLED_SIDE)) for i in range(POOLED_SIDE)]
    counted = list(Counter(cells).items()) if distinct else [(cell, 1) for cell in cells]
    matrix = np.zeros((len(counted), size), np.float32)
    for row, ((start, stop), _) in zip(matrix, counted, strict=True):
        row[start:stop] = 1 / (stop - start)
    return matrix, np.array([count for _, count in counted], np.float32)


class PooledContext(layers.HasFastPath):
    """Pools the feature map to 7x7, to make the keys and values of PVTv2's "linear" attention.

    Pooling enlarges a small map, so that most keys are copies. The fast path keeps one of each, and also returns the
    log of its count. Adding that to the attention logits gives the same softmax.
    """

    def __init__(self, width: int, *, rngs: nnx.Rngs) -> None:
        self.conv = Conv(width, width, 1, init=init.he_out, rngs=rngs)
        self.norm = LayerNorm(width)

    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array | None]:
        rows, row_counts = _adaptive_pooling(x.shape[1], distinct=self.fast_path)
        columns, column_counts = _adaptive_pooling(x.shape[2], distinct=self.fast_path)
        matrix = jnp.asarray(np.kron(rows, columns), x.dtype)

        def pool(x: jax.Array) -> jax.Array:
            return jnp.einsum("kt,btc->bkc", matrix, x.reshape(len(x), -1, x.shape[-1]))[:, :, None]

        # A 1x1 convolution commutes with averaging, so it can run on whichever map is smaller.
        enlarges = matrix.shape[0] > matrix.shape[1]
        x = pool(self.conv(x)) if self.fast_path and enlarges else self.conv(pool(x))
        counts = np.kron(row_counts, column_counts)
        return self.norm(x, layers.gelu), jnp.asarray(np.log(counts)) if counts.max() > 1 else None


class StridedContext(nnx.Module):
    """Makes one token of each patch of the feature map, for the keys and values of PVTv2's standard attention."""

    def __init__(self, width: int, patch: int, *, rngs: nnx.Rngs) -> None:
        self.conv = Conv(width, width, patch, stride=patch, padding=0, init=init.he_out, rngs=rngs)
        self.norm = LayerNorm(width)

    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array | None]:
        return self.norm(self.conv(x)), None


class Attention(layers.HasFastPath):
    """Attends from every position to the smaller feature map that `context` makes, or to the whole map without one."""

    def __init__(self, width: int, context: PooledContext | StridedContext | None, *, rngs: nnx.Rngs) -> None:
        self.heads = width // HEAD_WIDTH
        self.query = Dense(width, width, init=DENSE_INIT, rngs=rngs)
        self.context = context
        self.key_value = Dense(width, 2 * width, init=DENSE_INIT, rngs=rngs)
        self.output = Dense(width, width, init=DENSE_INIT, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        context, log_counts = (x, None) if self.context is None else self.context(x)
        keys, values = layers.split_channels(self.key_value(context), 2)
        if self.fast_path and context.shape[1:3] == (1, 1):  # a softmax over one key is 1
            return jnp.broadcast_to(self.output(values), x.shape)
        parts = (layers.split_heads(part, self.heads) for part in (self.query(x), keys, values))
        return self.output(layers.merge_heads(layers.attend(*parts, bias=log_counts))).reshape(x.shape)


class ConvMlp(nnx.Module):
    """Applies an MLP with a depthwise convolution inside, which stands in for position embeddings."""

    def __init__(self, width: int, hidden: int, *, relu: bool, rngs: nnx.Rngs) -> None:
        self.expand = Dense(width, hidden, init=DENSE_INIT, rngs=rngs)
        self.relu = relu
        # The source divides the fan-out by the groups, which makes it the fan-in.
        self.depthwise = Conv(hidden, hidden, 3, groups=hidden, init=init.he_in, rngs=rngs)
        self.project = Dense(hidden, width, init=DENSE_INIT, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.expand(x)
        return self.project(layers.gelu(self.depthwise(layers.relu(x) if self.relu else x)))


def _context(stage: int, *, linear: bool, rngs: nnx.Rngs) -> PooledContext | StridedContext | None:
    if linear:
        return PooledContext(WIDTHS[stage], rngs=rngs)
    return StridedContext(WIDTHS[stage], 8 >> stage, rngs=rngs) if stage < 3 else None


class Level(nnx.Module):
    """Holds stage `index` of the network: a strided convolution, `depth` transformer blocks and a norm."""

    def __init__(self, index: int, depth: int, *, linear: bool, rngs: nnx.Rngs) -> None:
        width = WIDTHS[index]
        inputs, size, stride = (WIDTHS[index - 1], 3, 2) if index else (3, 7, 4)
        self.embed = Conv(inputs, width, size, stride=stride, init=init.he_out, rngs=rngs)
        self.embed_norm = LayerNorm(width)
        self.blocks = layers.Chain()
        for _ in range(depth):
            attention = Attention(width, _context(index, linear=linear, rngs=rngs), rngs=rngs)
            mlp = ConvMlp(width, width * MLP_RATIOS[index], relu=linear, rngs=rngs)
            self.blocks.append(layers.TransformerBlock(width, attention, mlp, eps=1e-6))
        self.norm = LayerNorm(width, eps=1e-6)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.norm(self.blocks(self.embed_norm(self.embed(x))))


class PVTv2(nnx.Module):
    """Classifies with four stages of `depths` blocks. `linear` pools the keys and values of each block to 7x7."""

    def __init__(
        self, depths: tuple[int, ...], *, linear: bool, num_classes: int, image_size: int, rngs: nnx.Rngs
    ) -> None:
        self.stages = layers.Chain(Level(i, depth, linear=linear, rngs=rngs) for i, depth in enumerate(depths))
        self.head = Dense(WIDTHS[-1], num_classes, init=DENSE_INIT, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.head(layers.global_average(self.stages(x)))


pvtv2_b1_cifar = partial(PVTv2, (2, 2, 2, 2), linear=True)
pvtv2_b2 = partial(PVTv2, (3, 4, 6, 3), linear=False)

PYTORCH_NAMES: pytorch.Renames = (
    (r"^stages\.0\.embed", "patch_embed.embed"),
    (r"(stages\.\d)\.embed", r"\1.downsample.embed"),
    (r"\.embed_norm", ".norm"),
    (r"\.embed\.", ".proj."),
    (r"\.query", ".q"),
    (r"\.key_value", ".kv"),
    (r"\.context\.conv", ".sr"),
    (r"\.context\.norm", ".norm"),
    (r"\.depthwise", ".dwconv"),
    *pytorch.TIMM_BLOCK_NAMES,
)
