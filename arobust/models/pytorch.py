"""Reading the weights of a network's PyTorch twin."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

# (pattern, replacement) pairs that turn one of our paths into the twin's, applied one after the other.
Renames = Sequence[tuple[str, str]]

_LEAVES: Renames = (
    (r"\.(kernel|scale)$", ".weight"),
    (r"\.mean$", ".running_mean"),
    (r"\.var$", ".running_var"),
)


def twin_name(path: str, renames: Renames) -> str:
    for pattern, replacement in (*_LEAVES, *renames):
        path = re.sub(pattern, replacement, path)
    return path


def convert(tensors: Mapping[str, np.ndarray], paths: Sequence[str], renames: Renames) -> dict[str, np.ndarray]:
    """The twin's tensors, under our `paths` and in our layouts."""
    found = {path: tensors[twin_name(path, renames)] for path in paths}
    return {
        path: (tensor.transpose(2, 3, 1, 0) if tensor.ndim == 4 else tensor.T) if path.endswith(".kernel") else tensor
        for path, tensor in found.items()
    }
