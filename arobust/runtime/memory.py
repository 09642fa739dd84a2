"""Says how much memory this process has used, and how much it may use: on its accelerator, or else on the host."""

import contextlib
import sys
from pathlib import Path

import jax
import psutil


def peak_bytes() -> int:
    """Returns the most that the process has used so far."""
    if on_device := max((each.memory_stats() or {}).get("peak_bytes_in_use", 0) for each in jax.local_devices()):
        return on_device
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def free_on_host() -> int:
    """Returns how much more the process can take before it is swapped out or killed."""
    free = psutil.virtual_memory().available
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):  # a container's, in either version of cgroups
        with contextlib.suppress(OSError, ValueError):
            free = min(free, int(Path("/sys/fs/cgroup", limit).read_text()) - psutil.Process().memory_info().rss)
    return free
