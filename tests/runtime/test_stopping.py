"""Ctrl-C and SIGTERM."""

import hashlib
import os
import signal

import numpy as np
import pytest

from arobust.cli import main
from arobust.evaluation.engine.progress import Progress
from arobust.runs.checkpoint_files import saved_steps
from arobust.runtime import stopping
from arobust.training import loop
from tests.helpers import final_state, results_and_folder, tiny_flags, verdicts
from tests.runtime.command import signal_after_step

FLAGS = tiny_flags(
    train__monitor_every_epochs=2,
    train__monitor_examples=32,
    eval__examples=128,
    eval__batch_size=8,
    eval__eps__linf=0.01,
)


@pytest.fixture(autouse=True)
def _plain_handlers():
    """A shell starts its background jobs with Ctrl-C ignored."""
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, earlier)


def signal_at_record(count):
    record, seen = Progress.record, []

    def signal_first(self, *arguments):
        seen.append(arguments)
        if len(seen) == count:
            os.kill(os.getpid(), signal.SIGTERM)
        record(self, *arguments)

    return signal_first, seen


@pytest.mark.slow
def test_stops_in_training_monitoring_and_evaluation_lose_nothing(tmp_path, monkeypatch, one_device):
    whole, run = tmp_path / "whole", tmp_path / "run"
    assert main([*FLAGS, f"--workdir={whole}"]) == 0

    with monkeypatch.context() as patch:
        patch.setattr(loop._Trainer, "after_step", signal_after_step(1, signal.SIGINT))
        assert main([*FLAGS, f"--workdir={run}"]) == 130
    assert saved_steps(run / "checkpoints") == [1]

    with monkeypatch.context() as patch:  # the last step's monitoring
        patch.setattr(Progress, "record", signal_at_record(1)[0])
        assert main([*FLAGS, f"--workdir={run}"]) == 143
    assert saved_steps(run / "checkpoints") == [1, 6]
    assert "robust_accuracy" not in (run / "metrics.jsonl").read_text()
    assert main(["train", *FLAGS, f"--workdir={run}"]) == 0

    record, trials = signal_at_record(3)
    monkeypatch.setattr(Progress, "record", record)
    assert main([*FLAGS, f"--workdir={run}"]) == 143
    assert 3 <= len(trials) < verdicts(whole)["clean"].sum()
    assert main([*FLAGS, f"--workdir={run}"]) == 0
    assert len(trials) == verdicts(whole)["clean"].sum()  # so none ran twice

    np.testing.assert_equal(final_state(run), final_state(whole))
    np.testing.assert_equal(verdicts(run), verdicts(whole))
    assert results_and_folder(run)[0]["stored"] == results_and_folder(whole)[0]["stored"]
    assert (run / "metrics.jsonl").read_text() == (whole / "metrics.jsonl").read_text()
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_second_ctrl_c_does_not_wait():
    survived = []
    with pytest.raises(stopping.Stopped), stopping.deferred():
        for press in (1, 2):
            signal.raise_signal(signal.SIGINT)
            survived.append(press)
    assert survived == [1]


def test_a_programs_own_handler_is_left_alone():
    calls = []
    signal.signal(signal.SIGINT, lambda *_: calls.append(1))
    with stopping.deferred():
        signal.raise_signal(signal.SIGINT)
    assert calls == [1]


def never_compiles():
    """Like XLA's compiler, it does not come back to Python."""
    print("busy", flush=True)
    hashlib.pbkdf2_hmac("sha512", b"", b"", 2**31 - 1)


@pytest.mark.slow
def test_the_command_stops_even_while_compiling(start, tmp_path):
    child = start(*tiny_flags(model__name="tests.runtime.test_stopping:never_compiles"), f"--workdir={tmp_path}")
    assert "busy\n" in iter(child.stdout.readline, "")
    child.terminate()
    assert "Stopped." in child.communicate(timeout=120)[0]
    assert child.returncode == 143
