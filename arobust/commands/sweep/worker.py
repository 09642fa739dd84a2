"""One run of a sweep, in a process of its own: both the starting of that process, and what it does."""

import hashlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from pathlib import Path

from arobust.config import recipes
from arobust.config.parsing import from_flat, to_flat
from arobust.config.schema import Settings
from arobust.runs.directory import RunDirectory
from arobust.runtime import failures, files, stopping

# The process is set up before anything imports JAX.
_START = f"from arobust.runtime import tuning; tuning.set_up(); from {__name__} import work; raise SystemExit(work())"


def is_finished(run: RunDirectory, settings: Settings) -> bool:
    """Told from the run's receipts, without loading its network or data."""
    evaluation = _receipts(run).get(_digest(settings))
    return bool(evaluation) and (run.evaluations / str(evaluation) / "results.json").exists()


def run_in_new_process(workdir: Path, settings: Settings) -> str | None:
    """Why it failed, if it did."""
    with tempfile.TemporaryDirectory() as scratch:
        reason = Path(scratch, "reason")
        order = json.dumps({"workdir": str(workdir), "settings": to_flat(settings), "reason": str(reason)})
        # The same modules as here, also from a checkout that is not installed.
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
        return None if status == 0 else reason.read_text() if reason.exists() else f"it exited with status {status}."


def _receipts(run: RunDirectory) -> dict[str, str]:
    return files.read_json(run.sweeps)["finished"] if run.sweeps.exists() else {}


def _digest(settings: Settings) -> str:
    return hashlib.sha256(json.dumps(to_flat(settings), sort_keys=True).encode()).hexdigest()[:16]


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # returns when the sweep's end of the pipe closes
    os._exit(1)


def work() -> int:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    from arobust.commands import jobs

    order = json.loads(sys.argv[1])
    run, settings = RunDirectory(order["workdir"]), from_flat(order["settings"])
    try:
        results = jobs.train_and_evaluate(recipes.to_config(settings), run.path)
        files.write_json(run.sweeps, {"finished": _receipts(run) | {_digest(settings): results["evaluation"]}})
    except KeyboardInterrupt as stop:
        return stopping.exit_status(stop)
    except Exception as error:
        if (reason := failures.explain(error)) is None:
            traceback.print_exc()
        Path(order["reason"]).write_text(reason or repr(error)[:300])
        return 1
    return 0
