"""All process-wide settings: the allocator, the CPU split, the compilation cache and the signal handlers.

Only the console entry point and a sweep's workers turn them on. Calling arobust from Python changes none of them.
"""

import contextlib
import ctypes
import functools
import importlib.util
import os
import platform
import sys
from importlib import metadata
from pathlib import Path

from arobust.runtime import files, stopping

_SPLIT = "AROBUST_SPLIT_CPU"  # An environment variable, since a sweep's workers inherit the devices.
_OWN_CACHE = "AROBUST_OWN_CACHE"
_NEWEST_JAXLIB_TRIED = (0, 12)

_is_on = False


def turn_on(*, on_cpu: bool = False) -> None:
    """Tunes this process. It does nothing once JAX is imported, which is when JAX reads most of these settings.

    With `on_cpu`, the process leaves any accelerator to others, such as a run that is training.
    """
    global _is_on
    if _is_on or "jax" in sys.modules:
        return
    _is_on = True
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    if on_cpu:
        os.environ["JAX_PLATFORMS"] = "cpu"
    stopping.install_handlers()
    _keep_compiled_programs()
    split_cpu()


def restart_with_huge_pages() -> None:
    """Starts the same command again with huge pages, which glibc can only be asked for at start-up.

    It does so only if Python was started for arobust alone: not under a debugger, or by someone's program.
    """
    as_script = sys.orig_argv[1:] == sys.argv and Path(sys.argv[0]).name in ("arobust", "launch.py")
    as_module = sys.orig_argv[1:3] == ["-m", "arobust"]
    if (as_script or as_module) and sys.gettrace() is None and ask_for_huge_pages():
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])


def ask_for_huge_pages() -> bool:
    """Makes processes that start from now on use huge pages, and returns whether that is a change.

    XLA on CPU maps fresh memory at every step. With small pages, the page faults take half of the update's time.
    """
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    if platform.libc_ver()[0] != "glibc" or "malloc.hugetlb" in tunables or _has_accelerator():
        return False
    os.environ["GLIBC_TUNABLES"] = ":".join(filter(None, [tunables, "glibc.malloc.hugetlb=1"]))
    return True


@functools.cache
def reuse_freed_memory() -> None:
    """Lets glibc keep up to 62 MB of freed memory, as it does by itself once a program has freed a large array.

    Until then it hands PyTorch's activations back after every pass, and the page faults take a third of the next.
    This sets nothing, so it needs no `turn_on`, and limits that the user has given to glibc still hold.
    """
    bytes(31 * 2**20)  # It keeps twice the largest block so far, if that was under 32 MB.


def return_free_memory() -> None:
    """Hands freed memory back to the system. glibc keeps it for each thread, and a checkpoint passes through many."""
    if _is_on and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def split_cpu() -> None:
    """Presents the CPU to JAX as two devices, unless the user has chosen a number or there is an accelerator.

    Two devices with half a batch each keep the cores busier than one, whose small operations wait for each other.
    """
    flags, version = os.environ.get("XLA_FLAGS", ""), tuple(map(int, metadata.version("jaxlib").split(".")[:2]))
    is_chosen = "JAX_NUM_CPU_DEVICES" in os.environ or "device_count" in flags
    # XLA exits on a flag that it does not know, so these are given only to the versions that were tried.
    if not (is_chosen or _has_accelerator()) and usable_cores() > 1 and version <= _NEWEST_JAXLIB_TRIED:
        # By default XLA aborts if one device waits 40 s for the other, as it may while a laptop sleeps.
        timeouts = (
            f"--xla_cpu_collective_call_{limit}_timeout_seconds=1000000" for limit in ("warn_stuck", "terminate")
        )
        os.environ.update({"JAX_NUM_CPU_DEVICES": "2", _SPLIT: "1", "XLA_FLAGS": " ".join([*timeouts, flags])})


def has_split_cpu() -> bool:
    """Returns whether it was `split_cpu`, and not the user, that asked for several CPU devices."""
    return _SPLIT in os.environ


def keeps_compiled_programs() -> bool:
    """Returns whether it was arobust, and not the user, that turned on JAX's compilation cache."""
    return _OWN_CACHE in os.environ


def usable_cores() -> int:
    """Returns how many cores this process may use. In a cluster job, that is often fewer than the machine has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _has_accelerator() -> bool:
    return any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))


def _keep_compiled_programs() -> None:
    """Turns on JAX's compilation cache, unless the user has set one up or the cache folder is read-only."""
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    with contextlib.suppress(OSError, RuntimeError):
        (folder := files.cache_folder() / "xla").mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            os.environ.update({"JAX_COMPILATION_CACHE_DIR": str(folder), _OWN_CACHE: "1"})
            os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(2 * 2**30))
            os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
