"""Calls a function in a new process, so that its memory is freed afterwards and its crash ends nothing else."""

import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from arobust.errors import UserError
from arobust.runtime import failures, files, logs, stopping, tuning


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """Returns what a module's function gives, or raises a UserError that says why it failed. Values cross as JSON."""
    with tempfile.TemporaryDirectory() as scratch:
        order, answer, reason = (Path(scratch, name) for name in ("order", "answer", "reason"))
        order.write_text(json.dumps([function.__module__, function.__name__, arguments, logs.verbosity()]))
        # The child must import the same modules, even from a checkout that is not installed.
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        command = [sys.executable, "-P", "-c", f"from {__name__} import serve; raise SystemExit(serve())", scratch]
        with subprocess.Popen(command, stdin=subprocess.PIPE, env=environment) as child:
            try:
                status = child.wait()
            except KeyboardInterrupt:
                child.terminate()  # the signal may have come to this process alone
                child.wait()
                raise
        if status - 128 in (signal.SIGINT, signal.SIGTERM):
            raise stopping.Stopped(status - 128)
        if status < 0:
            raise UserError(f"its process was killed by signal {-status}. Signal 9 often means that memory ran out.")
        if status:
            raise UserError(reason.read_text("utf-8") if reason.exists() else f"it exited with status {status}.")
        return json.loads(answer.read_text())


def serve() -> int:
    """Makes the call that the folder in the first argument describes, and returns the exit status."""
    tuning.turn_on()  # before the function's module imports JAX
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    scratch = Path(sys.argv[1])
    module, name, arguments, verbosity = json.loads((scratch / "order").read_text())
    logs.set_up(verbosity)
    try:
        answer = getattr(importlib.import_module(module), name)(*arguments)
        (scratch / "answer").write_text(json.dumps(answer))
    except KeyboardInterrupt as stop:
        return stopping.exit_status(stop)
    except Exception as error:
        if (reason := failures.explain(error)) is None:
            traceback.print_exc()
        files.write_atomically(scratch / "reason", reason or repr(error)[:300])
        return 1
    return 0


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # returns when the parent's end of the pipe closes
    os._exit(1)
