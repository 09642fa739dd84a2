"""Provides the layers that the zoo's networks share. They follow PyTorch's conventions.

A feature map is (batch, height, width, channels), and a sequence of tokens is (batch, tokens, channels). Parameters are
float32, and each layer computes in the dtype of its input, so one cast at a network's entrance chooses its precision.
"""

# ruff: noqa: F401 (the imports are what the package offers)
from arobust.kernels.cpu import fence
from arobust.models.layers import init
from arobust.models.layers.attention import (
    RelativeBias,
    SelfAttention,
    attend,
    merge_heads,
    offsets,
    split_channels,
    split_heads,
)
from arobust.models.layers.blocks import ConvNorm, Mlp, NormConv, TransformerBlock, apply_activated, gelu, relu
from arobust.models.layers.containers import Chain, Level
from arobust.models.layers.dropout import Dropout, DropPath, rising_rates
from arobust.models.layers.fast_paths import HasFastPath, plain_form
from arobust.models.layers.fusion import fused_attention
from arobust.models.layers.linear import Conv, Dense
from arobust.models.layers.norms import BatchNorm, LayerNorm, MapNorm
from arobust.models.layers.pooling import global_average, halve, local_average, max_pool
from arobust.models.layers.rematerialization import rematerialize_blocks
from arobust.models.layers.tokens import PatchTokens, add_to_patches
