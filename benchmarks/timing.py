"""What the benchmarks share: fair timing, and a description of the machine."""

import os
import platform
import time
from collections.abc import Callable, Mapping
from importlib import metadata
from pathlib import Path

from arobust import devices


def time_once(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def time_in_turns(contenders: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    """Seconds per call. The contenders take turns, so that a busy neighbour slows them all alike."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, function in contenders.items():
            seconds[name].append(time_once(function))
    return seconds


def describe_machine(*packages: str) -> str:
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if "model name" in line] if info.exists() else []
    processor = names[0].partition(": ")[2] if names else platform.processor()
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("jax", "flax", *packages))
    return f"{processor}, {os.cpu_count()} cores; JAX on {devices.describe(devices.data_mesh())}; {versions}"
