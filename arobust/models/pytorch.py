"""Converts weights from and to a network's PyTorch equivalent: the PyTorch network that computes the same function."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

# These (pattern, replacement) pairs are applied in order, and turn one of our parameter paths into PyTorch's name.
Renames = Sequence[tuple[str, str | Callable[[re.Match[str]], str]]]

TIMM_BLOCK_NAMES: Renames = (
    (r"attention_norm", "norm1"),
    (r"mlp_norm", "norm2"),
    (r"\.attention\.", ".attn."),
    (r"\.output", ".proj"),
    (r"\.expand", ".fc1"),
    (r"\.project\.", ".fc2."),
)
RESNET_BRANCH_NAMES: Renames = (
    (r"branch\.(\d)\.conv", lambda match: f"conv{int(match[1]) + 1}"),
    (r"branch\.(\d)\.norm", lambda match: f"bn{int(match[1]) + 1}"),
)
_LEAVES: Renames = (
    (r"\.(kernel|scale)$", ".weight"),
    (r"\.mean$", ".running_mean"),
    (r"\.var$", ".running_var"),
)
_BOOKKEEPING = ("num_batches_tracked", "relative_position_index", "attn_mask", "attention_bias_idxs")
# By family, the tensors that have another number of axes in PyTorch, and that number.
_OTHER_RANKS = {
    "levit": (r"^stages.*linear\.weight", 2),
    "poolformer": (r"mlp\.fc\d\.weight", 4),
    "preactresnet": (r"^head\.fc\.weight", 4),
    "vit": (r"cls_token|pos_embed", 3),
}

# The architectures of timm that compute what a network of the zoo does. Some others have the very same tensors.
TIMM_ARCHITECTURES = {
    "resnet18": ("resnet18",),
    "resnet50": ("resnet50",),
    "resnet101": ("resnet101",),
    "resnext50": ("resnext50_32x4d",),
    "wide_resnet50": ("wide_resnet50_2",),
    "preactresnet50": ("resnetv2_50",),
    "densenet201": ("densenet201",),
    "vit_s16": ("vit_small_patch16_224", "vit_small_patch16_384", "deit_small_patch16_224"),
    "vit_b16": ("vit_base_patch16_224", "vit_base_patch16_384", "deit_base_patch16_224", "deit_base_patch16_384"),
    "mixer_s16": ("mixer_s16_224",),
    "swin_t": ("swin_tiny_patch4_window7_224",),
    "levit256": ("levit_256",),
    "pvtv2_b1_cifar": ("pvt_v2_b1",),
    "pvtv2_b2": ("pvt_v2_b2",),
}


def state_dict_name(path: str, renames: Renames) -> str:
    """Returns the name that the PyTorch equivalent's state dict has for our parameter path `path`."""
    for pattern, replacement in (*_LEAVES, *renames):
        path = re.sub(pattern, replacement, path)
    return path


def is_bookkeeping(name: str) -> bool:
    """Tells whether a state dict's entry is a counter or an index, which our networks have no use for."""
    return name.endswith(_BOOKKEEPING)


def convert(tensors: Mapping[str, np.ndarray], ours: Mapping[str, Any], renames: Renames) -> dict[str, np.ndarray]:
    """Transposes and reshapes PyTorch's `tensors` to the layouts of our weights, `ours`. They keep their names.

    PyTorch's bookkeeping buffers are dropped. Any other tensor that we have no place for is returned as it is, so that
    the caller can name it in an error.
    """
    paths = {state_dict_name(path, renames): path for path in ours}
    converted = {}
    for name, tensor in tensors.items():
        if name in paths:
            converted[name] = _relayout(tensor, ours[paths[name]].shape, paths[name].endswith(".kernel"))
        elif not is_bookkeeping(name):
            converted[name] = tensor
    return converted


def to_state_dict(ours: Mapping[str, np.ndarray], renames: Renames, family: str) -> dict[str, np.ndarray]:
    """Undoes `convert`: returns our weights under the equivalent's names, and in its layouts."""
    state, (pattern, rank) = {}, _OTHER_RANKS.get(family, ("^$", 0))
    for path, tensor in ours.items():
        if re.search(pattern, name := state_dict_name(path, renames)):
            tensor = _relayout(tensor, (1,) * rank, is_kernel=False)
        if path.endswith(".kernel"):
            tensor = tensor.transpose(3, 2, 0, 1) if tensor.ndim == 4 else tensor.T
        state[name] = np.ascontiguousarray(tensor)
        if name.endswith(".running_var"):
            state[name.removesuffix("running_var") + "num_batches_tracked"] = np.zeros((), np.int64)
    return state


def _relayout(tensor: np.ndarray, shape: tuple[int, ...], is_kernel: bool) -> np.ndarray:
    """Moves a kernel's axes from PyTorch's order to ours, and gives `tensor` as many axes as `shape` if it can."""
    if is_kernel:
        tensor = tensor.transpose(2, 3, 1, 0) if tensor.ndim == 4 else tensor.T
    # Leading axes of 1 are a convention: a dense layer may be stored as a 1x1 convolution, or the reverse.
    while tensor.ndim > len(shape) and tensor.shape[0] == 1:
        tensor = tensor[0]
    return tensor.reshape((1,) * (len(shape) - tensor.ndim) + tensor.shape)
