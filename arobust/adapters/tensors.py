"""Converts between PyTorch's tensors and NumPy. PyTorch is imported only once a user has passed one of its objects."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np


def is_tensor(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def to_numpy(value: Any) -> Any:
    """Returns a tensor from any device as a NumPy array, and anything else as it is."""
    if not is_tensor(value):
        return value
    # NumPy has no bfloat16.
    return (value.float() if value.is_floating_point() else value).numpy(force=True)


def channels_last(images: Any) -> tuple[Any, Callable[[np.ndarray], Any]]:
    """Returns the images as an NHWC array, and a function that turns such an array into the form that was given.

    A tensor is taken to be NCHW and anything else NHWC, unless only the other reading has a likely number of channels.
    """
    array = to_numpy(images)
    shape = tuple(getattr(array, "shape", ()))
    first, last = (shape[1] <= 4, shape[3] <= 4) if len(shape) == 4 else (False, True)
    is_nchw = first if first != last else is_tensor(images)

    def as_given(found: np.ndarray) -> Any:
        found = np.ascontiguousarray(found.transpose(0, 3, 1, 2)) if is_nchw else found
        return sys.modules["torch"].from_numpy(found).to(images.device) if is_tensor(images) else found

    return np.asarray(array).transpose(0, 2, 3, 1) if is_nchw else array, as_given
