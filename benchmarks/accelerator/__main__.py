"""Runs the checks and then the timings, each in a process of its own, and prints every finding as it comes.

The exit status is 1 if a check fails, anything crashes, or the time limit cuts work off.
"""

import argparse
import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from typing import NamedTuple

from arobust.runtime import tuning
from benchmarks.accelerator import turns

_SMALL_NETWORKS = ("small_cnn", "small_vit")
_TIMED_NETWORKS = ("pvtv2_b1_cifar", "resnet50", "vit_s16")
_CORES_FOR_A_JOB = 2  # Nearly all of the time goes on compiling, which the host does.


class Job(NamedTuple):
    """Names a function in this package that yields lines, and its arguments."""

    module: str
    function: str
    arguments: tuple[str, ...] = ()


def list_checks(small: bool) -> list[Job]:
    from arobust.models import zoo

    families = {entry.family: name for name, entry in reversed(zoo.MODELS.items()) if entry.image_size == 32}
    networks = _SMALL_NETWORKS if small else [*families.values(), "laptop_cnn"]
    return [
        Job("checks", "life_of_a_run"),
        Job("checks", "closed_form_radii", ("fast",) if small else ("fast", "autoattack")),
        *[Job("pytorch_checks", "module_on_its_device")] * bool(importlib.util.find_spec("torch")),
        *(Job("checks", "against_the_cpu", (name,)) for name in networks),
    ]


def list_timings(small: bool) -> list[Job]:
    """Lists the timings, the most wanted first."""
    scale, networks = ("small", ("resnet18_cifar",)) if small else ("full", _TIMED_NETWORKS)
    dtypes = ("float32",) if small else ("bfloat16", "float32")
    training = [Job("timings", "training", (scale, name, dtype)) for name in networks for dtype in dtypes]
    return [
        *training,
        *(Job("timings", "suite", (scale, name)) for name in ("fast", "autoattack")[: 1 if small else 2]),
    ]


def run(job: Job, deadline: float) -> bool | None:
    """Runs a job in a new process, which prints its own findings. Returns whether it passed, or None if cut off."""
    words = [job.module, job.function, *job.arguments]
    try:
        if (left := deadline - time.monotonic()) <= 0:
            raise subprocess.TimeoutExpired(words, 0)
        status = subprocess.run([sys.executable, "-m", __package__, "--job", *words], timeout=left).returncode
    except subprocess.TimeoutExpired:
        print("CUT OFF by --minutes:", *words[1:], flush=True)
        return None
    if status:
        print(f"FAILED with status {status}:", *words[1:], flush=True)
    return not status


def work(module: str, function: str, *arguments: str) -> int:
    """Does one job in this process, and returns its exit status."""
    from benchmarks.accelerator import checks

    find: Callable[..., Iterator[str]] = getattr(importlib.import_module(f"{__package__}.{module}"), function)
    has_failed = False
    for line in find(*arguments):
        print(line, flush=True)
        has_failed |= line.startswith(checks.FAILED)
    return int(has_failed)


def clashing_libraries() -> list[str]:
    """Returns NVIDIA's packages that are installed for both CUDA 12 and 13. Such a pair writes the same files."""
    installed = {each.name.lower().replace("_", "-") for each in metadata.distributions()}
    pairs = ([f"nvidia-{library}-cu{edition}" for edition in (12, 13)] for library in ("cudnn", "nccl"))
    return [name for pair in pairs if installed.issuperset(pair) for name in pair]


def main(words: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=sys.modules[__package__].__doc__)
    parser.add_argument("--small", action="store_true", help="tiny networks and batches, which a CPU can manage")
    parser.add_argument("--only", choices=("checks", "timings"))
    parser.add_argument("--minutes", type=float, default=8.75, help="what is unfinished by then is cut off")
    parser.add_argument("--job", nargs="+", help=argparse.SUPPRESS)
    flags, start = parser.parse_args(words), time.monotonic()
    if flags.job:
        return work(*flags.job)
    if clashing := clashing_libraries():
        parser.exit(
            2,
            f"These packages have overwritten each other's files: {', '.join(clashing)}.\n"
            "Make a new environment, and in it run: pip install '.[cuda13,torch]'\n",
        )
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The jobs and PyTorch share the device.
    deadline = start + 60 * flags.minutes
    passed = [run(Job("timings", "machine"), deadline)]
    # A TPU serves one process at a time.
    at_once = 1 if importlib.util.find_spec("libtpu") else max(tuning.usable_cores() // _CORES_FOR_A_JOB, 1)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(at_once) as pool:
        os.environ[turns.FOLDER] = folder
        for name, jobs in (("checks", list_checks(flags.small)), ("timings", list_timings(flags.small))):
            if flags.only in (None, name):
                passed += pool.map(lambda job: run(job, deadline), jobs)
    counts = f"{passed.count(True)} jobs passed, {passed.count(False)} failed and {passed.count(None)} were cut off"
    print(f"{counts}, in {(time.monotonic() - start) / 60:.1f} minutes.")
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
