"""Lets JAX use a GPU beside PyTorch. By default, its first array there reserves three quarters of the memory."""

import functools
import os

import jax
from jax._src import xla_bridge  # Nothing public says whether JAX has started.

_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"


@functools.cache
def start_without_reserving() -> bool:
    """Starts JAX so that it takes memory only as it needs it, if that is still possible. Returns whether it does so."""
    if xla_bridge.backends_are_initialized() or _PREALLOCATE in os.environ:
        return os.environ.get(_PREALLOCATE, "").lower() in ("false", "0")
    os.environ[_PREALLOCATE] = "false"
    try:
        jax.devices()
    finally:
        del os.environ[_PREALLOCATE]
    return True


def find(index: int) -> jax.Device | None:
    """Returns JAX's device for the GPU of this CUDA index, unless it has none, or using it would reserve its memory."""
    grows = start_without_reserving()
    own = (each for each in jax.local_devices() if each.platform == "gpu" and each.local_hardware_id == index)
    return next((each for each in own if grows or (each.memory_stats() or {}).get("peak_bytes_in_use")), None)
