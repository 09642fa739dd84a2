"""The process's logging, memory and CPU. Settings change only in one that is arobust's own, not in users' Python."""

import contextlib
import ctypes
import importlib.util
import logging
import os
import platform
import sys
from importlib import metadata
from pathlib import Path

from arobust.runtime import files, stopping

_SPLIT = "AROBUST_SPLIT_CPU"  # in the environment, since a sweep's runs inherit the devices
_NEWEST_TRIED = (0, 12)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()


def set_up() -> None:
    logger = logging.getLogger("arobust")
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)
    logging.getLogger("absl").setLevel(logging.CRITICAL)  # Orbax narrates every save, and logs what it raises
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    if "jax" not in sys.modules:  # or else this is someone's program, calling `main`
        stopping.take_over()
        _keep_compiled_programs()
        split_cpu()


def ask_for_huge_pages() -> bool:
    """XLA on CPU maps fresh memory at every step, and in small pages the faults are half of the update's time.

    It holds for processes that start from now on. Returns whether that is a change.
    """
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    if platform.libc_ver()[0] != "glibc" or "malloc.hugetlb" in tunables or _has_accelerator():
        return False
    os.environ["GLIBC_TUNABLES"] = ":".join(filter(None, [tunables, "glibc.malloc.hugetlb=1"]))
    return True


def restart_with_huge_pages() -> None:
    """Only if Python was started for our script alone: not under a debugger, or from someone's program."""
    is_ours = sys.orig_argv[1:] == sys.argv and Path(sys.argv[0]).name in ("arobust", "launch.py")
    if is_ours and sys.gettrace() is None and ask_for_huge_pages():
        os.execv(sys.executable, [sys.executable, *sys.argv])


def return_free_memory() -> None:
    """glibc keeps what each thread has freed, and a checkpoint passes through many threads."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _has_accelerator() -> bool:
    return any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))


def has_split_cpu() -> bool:
    """Whether the several CPU devices are our doing, and not the user's wish."""
    return _SPLIT in os.environ


def usable_cores() -> int:
    """A cluster job may use only some of its machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def split_cpu() -> None:
    """Two devices with half a batch each keep the cores busier than one, whose small operations wait for each other."""
    flags, version = os.environ.get("XLA_FLAGS", ""), tuple(map(int, metadata.version("jaxlib").split(".")[:2]))
    is_chosen = "JAX_NUM_CPU_DEVICES" in os.environ or "device_count" in flags
    # XLA exits on a flag that it does not know, so these are given only to the versions that were tried.
    if not (is_chosen or _has_accelerator()) and usable_cores() > 1 and version <= _NEWEST_TRIED:
        # By default XLA aborts if one device waits 40 s for the other, as it may while a laptop sleeps.
        patience = (
            f"--xla_cpu_collective_call_{limit}_timeout_seconds=1000000" for limit in ("warn_stuck", "terminate")
        )
        os.environ.update({"JAX_NUM_CPU_DEVICES": "2", _SPLIT: "1", "XLA_FLAGS": " ".join([*patience, flags])})


def _keep_compiled_programs() -> None:
    """JAX reads these as it is imported. The user's own values win, and a read-only home only costs time."""
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    with contextlib.suppress(OSError, RuntimeError):
        (folder := files.cache_folder() / "xla").mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
            os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(2 * 2**30))
            os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
