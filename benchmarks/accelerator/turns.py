"""Lets the timing jobs compile side by side, and then measure one at a time on an idle machine."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import filelock

FOLDER = "AROBUST_BENCHMARK_TURNS"  # the environment variable that names the jobs' shared folder


@contextlib.contextmanager
def preparing() -> Iterator[None]:
    """Marks work that would disturb a measurement. It does not begin during one."""
    folder = Path(os.environ[FOLDER])
    with contextlib.ExitStack() as held:
        with filelock.FileLock(folder / "measuring"):
            held.enter_context(filelock.FileLock(folder / f"preparing-{os.getpid()}"))
        yield


@contextlib.contextmanager
def measuring() -> Iterator[None]:
    """Waits until no other job prepares or measures, and keeps them from it until the block ends."""
    folder = Path(os.environ[FOLDER])
    with filelock.FileLock(folder / "measuring"):
        for other in folder.glob("preparing-*"):
            with filelock.FileLock(other):
                pass
        yield
