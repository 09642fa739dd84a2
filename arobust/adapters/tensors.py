"""Converts PyTorch's tensors to and from NumPy and JAX. It never imports PyTorch itself."""

import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from arobust.runtime import shared_gpu


def is_tensor(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def to_numpy(value: Any) -> Any:
    """Returns a tensor from any device as a NumPy array, and anything else as it is."""
    if not is_tensor(value):
        return value
    # NumPy has no bfloat16.
    return (value.float() if value.is_floating_point() else value).numpy(force=True)


def jax_device(device: Any) -> jax.Device:
    """Returns JAX's device for this one of PyTorch, or the CPU if JAX cannot use it."""
    return (shared_gpu.find(device.index) if device.type == "cuda" else None) or jax.devices("cpu")[0]


def to_jax(tensor: Any, device: jax.Device) -> jax.Array:
    """Returns the tensor on a device of JAX. They may share memory, so it must not be changed afterwards."""
    home = f"cuda:{device.local_hardware_id}" if device.platform == "gpu" and tensor.is_cuda else "cpu"
    array = jax.dlpack.from_dlpack(tensor.detach().to(home).contiguous())
    return array if array.device == device else jax.device_put(array, device)


def to_tensor(array: jax.Array) -> Any:
    """Returns a tensor to be read only, which shares the array's memory if PyTorch can use that device."""
    torch, [device] = sys.modules["torch"], array.devices()
    if device.platform == "cpu" or (device.platform == "gpu" and torch.cuda.is_available()):
        return torch.from_dlpack(array)
    return torch.from_numpy(np.array(array))


def channels_last(images: Any) -> tuple[Any, Callable[[np.ndarray], Any]]:
    """Returns the images as an NHWC array, and a function that turns such an array into the form that was given.

    A tensor is taken to be NCHW and anything else NHWC, unless only the other reading has a likely number of channels.
    """
    array, device = to_numpy(images), images.device if is_tensor(images) else None
    shape = tuple(getattr(array, "shape", ()))
    first, last = (shape[1] <= 4, shape[3] <= 4) if len(shape) == 4 else (False, True)
    is_nchw = first if first != last else is_tensor(images)

    def as_given(found: np.ndarray) -> Any:
        found = np.ascontiguousarray(found.transpose(0, 3, 1, 2)) if is_nchw else found
        return sys.modules["torch"].from_numpy(found).to(device) if device else found

    return np.asarray(array).transpose(0, 2, 3, 1) if is_nchw else array, as_given
