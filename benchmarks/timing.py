"""Provides what the benchmarks share: fair timing, tables, and a description of the machine."""

import multiprocessing
import os
import platform
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

from arobust.runtime import devices, tuning

T = TypeVar("T")


def time_once(function: Callable[[], object]) -> float:
    """Returns the seconds that one call of `function` takes."""
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def time_in_turns(contenders: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    """Returns each contender's seconds in each round. They take turns, so that other load slows them all alike."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, function in contenders.items():
            seconds[name].append(time_once(function))
    return seconds


def in_new_process(function: Callable[..., T], *arguments: Any) -> T:
    """Calls `function` in a fresh process, whose CPU devices and huge pages are set up as for the `arobust` command."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # JAX would leave PyTorch no GPU memory
    tuning.split_cpu()
    tuning.ask_for_huge_pages()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def markdown_table(rows: Sequence[Mapping[str, Any]]) -> str:
    if not rows:
        return ""
    lines = [list(rows[0]), ["---", *["--:"] * (len(rows[0]) - 1)], *(row.values() for row in rows)]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def describe_machine(*packages: str) -> str:
    """Returns a line that names the processor, JAX's devices, and the versions of jax, flax and `packages`."""
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if "model name" in line] if info.exists() else []
    processor = names[0].partition(": ")[2] if names else platform.processor()
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("jax", "flax", *packages))
    return f"{processor}, {os.cpu_count()} cores; JAX on {devices.describe(devices.data_mesh())}; {versions}"
