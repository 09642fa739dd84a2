"""Provides what the benchmarks share: fair timing, tables, and a description of the machine."""

import contextlib
import multiprocessing
import os
import platform
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import psutil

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


class Finished(NamedTuple):
    seconds: float
    output: str


def time_commands_in_turns(commands: Mapping[str, Sequence[str]], turn: float = 2.0) -> dict[str, list[Finished]]:
    """Returns the runs of each command, which is repeated until all have ended once.

    One runs for `turn` seconds while the others are suspended, so that a machine whose speed drifts slows all alike.
    """
    finished: dict[str, list[Finished]] = {name: [] for name in commands}
    running: dict[str, psutil.Popen] = {}
    seconds = dict.fromkeys(commands, 0.0)
    try:
        while not all(finished.values()):
            for name, command in commands.items():
                start = time.perf_counter()
                if name not in running:
                    running[name], seconds[name] = psutil.Popen(command, stdout=subprocess.PIPE, text=True), 0
                process, output = running[name], None
                process.resume()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    output = process.communicate(timeout=turn)[0]
                seconds[name] += time.perf_counter() - start
                if output is None:
                    process.suspend()
                elif running.pop(name).returncode:
                    raise subprocess.CalledProcessError(process.returncode, command)
                else:
                    finished[name].append(Finished(seconds[name], output))
    finally:
        for process in running.values():
            process.kill()
            process.communicate()
    return finished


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
