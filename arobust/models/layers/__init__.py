"""Layers shared by the zoo, with PyTorch's conventions and without XLA's slow paths on CPU.

Maps are NHWC and tokens are (batch, tokens, channels). Parameters are float32, and each layer computes in the
dtype of its input, so one cast at a network's entrance chooses its precision.
"""

from arobust.models.layers import init
from arobust.models.layers.attention import SelfAttention, attend, merge_heads, split_heads
from arobust.models.layers.blocks import ConvNorm, DropPath, Mlp, TransformerBlock, gelu
from arobust.models.layers.linear import Conv, Dense
from arobust.models.layers.norms import BatchNorm, LayerNorm
from arobust.models.layers.pooling import global_average
from arobust.models.layers.shortcuts import HasShortcuts, plain_form

__all__ = [
    "BatchNorm",
    "Conv",
    "ConvNorm",
    "Dense",
    "DropPath",
    "HasShortcuts",
    "LayerNorm",
    "Mlp",
    "SelfAttention",
    "TransformerBlock",
    "attend",
    "gelu",
    "global_average",
    "init",
    "merge_heads",
    "plain_form",
    "split_heads",
]
