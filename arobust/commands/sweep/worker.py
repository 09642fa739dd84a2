"""Does one run of a sweep in a new process. `run_in_new_process` starts that process, and `work` is its main."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from pathlib import Path

from arobust.commands.sweep import completion
from arobust.config import parsing
from arobust.config.schema import Settings
from arobust.runtime import failures, files, logs, stopping

# The process must be tuned before anything imports JAX, as importing this module does.
_START = f"from arobust.runtime import tuning; tuning.turn_on(); from {__name__} import work; raise SystemExit(work())"


def run_in_new_process(workdir: Path, settings: Settings) -> str | None:
    """Trains and evaluates one run, and waits for it. Returns why it failed, or None if it did not."""
    with tempfile.TemporaryDirectory() as scratch:
        reason = Path(scratch, "reason")
        context = {"workdir": str(workdir), "reason": str(reason), "verbosity": logs.verbosity()}
        order = json.dumps(context | {"settings": parsing.to_text(settings)})
        # The child must import the same modules, even from a checkout that is not installed.
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        with subprocess.Popen(
            [sys.executable, "-P", "-c", _START, order], stdin=subprocess.PIPE, env=environment
        ) as child:
            try:
                status = child.wait()
            except KeyboardInterrupt:
                child.terminate()  # the signal may have come to this process alone
                child.wait()
                raise
        if status - 128 in (signal.SIGINT, signal.SIGTERM):
            raise stopping.Stopped(status - 128)
        if status < 0:
            return f"its process was killed by signal {-status}. Signal 9 often means that memory ran out."
        if status == 0:
            return None
        return reason.read_text("utf-8") if reason.exists() else f"it exited with status {status}."


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # returns when the sweep's end of the pipe closes
    os._exit(1)


def work() -> int:
    """Does the run that the first argument describes, and returns the exit status."""
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    from arobust.workflows.evaluation import train_and_evaluate

    order = json.loads(sys.argv[1])
    logs.set_up(order["verbosity"])
    settings = parsing.from_text(order["settings"])
    try:
        run, results = train_and_evaluate(settings, order["workdir"])
        completion.write(run, settings, results)
    except KeyboardInterrupt as stop:
        return stopping.exit_status(stop)
    except Exception as error:
        if (reason := failures.explain(error)) is None:
            traceback.print_exc()
        files.write_atomically(Path(order["reason"]), reason or repr(error)[:300])
        return 1
    return 0
