import os
import subprocess
import sys

import pytest

from tests.helpers import ROOT


@pytest.fixture
def start():
    """Starts the command in a process of its own, which does not outlive the test."""
    children = []

    def start(*words, devices=1, **environment):
        environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
        command = [sys.executable, "-m", "tests.runtime.command", *words]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        children.append(subprocess.Popen(command, cwd=ROOT, env=os.environ | environment, **pipes))
        return children[-1]

    yield start
    for child in children:
        child.kill()
        child.communicate()
