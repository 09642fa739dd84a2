"""Lets CI take its turn through cases that are too many to run at once. `pytest -m exhaustive` runs all the others."""

import functools
import random
import shutil
import subprocess
from pathlib import Path

import pytest


@functools.cache
def commit():
    """Returns the checkout's commit hash, or nothing outside a repository."""
    if not shutil.which("git"):
        return ""
    return subprocess.run(
        ["git", "rev-parse", "HEAD"], cwd=Path(__file__).parent, capture_output=True, text=True
    ).stdout


def in_rotation(cases, count, *, quick=(), always=()):
    """Returns the cases as parameters. CI runs those of `quick` and `always`, and `count` that the commit picks."""
    cases = list(cases)
    picked = random.Random(commit()).sample([case for case in cases if case not in (*quick, *always)], count)

    def marks(case):
        return () if case in quick else pytest.mark.slow if case in (*always, *picked) else pytest.mark.exhaustive

    return [pytest.param(*(case if isinstance(case, tuple) else [case]), marks=marks(case)) for case in cases]
