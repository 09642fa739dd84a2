"""Reading the weights of a network's PyTorch twin."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

# (pattern, replacement) pairs that turn one of our paths into the twin's, applied one after the other.
Renames = Sequence[tuple[str, str | Callable[[re.Match[str]], str]]]

TIMM_BLOCK_NAMES: Renames = (
    (r"attention_norm", "norm1"),
    (r"mlp_norm", "norm2"),
    (r"\.attention\.", ".attn."),
    (r"\.output", ".proj"),
    (r"\.expand", ".fc1"),
    (r"\.project\.", ".fc2."),
)
_LEAVES: Renames = (
    (r"\.(kernel|scale)$", ".weight"),
    (r"\.mean$", ".running_mean"),
    (r"\.var$", ".running_var"),
)
_BOOKKEEPING = ("num_batches_tracked", "relative_position_index", "attn_mask", "attention_bias_idxs")


def twin_name(path: str, renames: Renames) -> str:
    for pattern, replacement in (*_LEAVES, *renames):
        path = re.sub(pattern, replacement, path)
    return path


def convert(tensors: Mapping[str, np.ndarray], ours: Mapping[str, Any], renames: Renames) -> dict[str, np.ndarray]:
    """The twin's tensors under their own names, in the layouts of `ours` wherever they fit."""
    paths = {twin_name(path, renames): path for path in ours}
    converted = {}
    for stored_name, tensor in tensors.items():
        name = re.sub(r"^(module\.|_orig_mod\.)+", "", stored_name)  # left by DataParallel and torch.compile
        if name in paths:
            converted[name] = _relayout(tensor, ours[paths[name]].shape, paths[name].endswith(".kernel"))
        elif not name.endswith(_BOOKKEEPING):
            converted[name] = tensor
    return converted


def _relayout(tensor: np.ndarray, shape: tuple[int, ...], is_kernel: bool) -> np.ndarray:
    if is_kernel:
        tensor = tensor.transpose(2, 3, 1, 0) if tensor.ndim == 4 else tensor.T
    # Leading axes of 1 are a convention: a dense layer may be stored as a 1x1 convolution, or the reverse.
    while tensor.ndim > len(shape) and tensor.shape[0] == 1:
        tensor = tensor[0]
    return tensor.reshape((1,) * (len(shape) - tensor.ndim) + tensor.shape)
