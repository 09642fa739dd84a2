import logging
import re
import signal
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import arobust
from arobust.adapters import modules
from arobust.runs.checkpoint_files import saved_steps
from arobust.runtime import files
from arobust.training import loop, window
from tests.helpers import TinyNet, final_state, tiny_config
from tests.runtime.command import signal_after_step

EVERY_STEP = {"train__checkpoint_every_minutes": 1e-9}
AUGMENTED = {"data__augmentation": "autoaugment_cifar10,pad_crop,flip"}


@pytest.mark.parametrize(
    ("options", "stop_at"),
    [
        ({}, 4),
        pytest.param(
            {"train__method": "trades", "train__average_decay": 0.9, "optimizer__name": "muon"},
            2,
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_resumed_run_equals_an_uninterrupted_one(tmp_path, monkeypatch, options, stop_at):
    config = tiny_config(**options, train__log_every_steps=5, **AUGMENTED, **EVERY_STEP)
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    arobust.train(config, whole)

    save = loop._Trainer.save

    def die_before_saving(self, state, step):
        if step > stop_at:
            raise KeyboardInterrupt
        save(self, state, step)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop._Trainer, "save", die_before_saving)
        arobust.train(config, resumed)
    assert saved_steps(resumed / "checkpoints")[-1] == stop_at  # in mid-epoch, with a later step already logged
    with (resumed / "metrics.jsonl").open("a") as log:
        log.write('{"step": 5, "lo')
    model = arobust.train(config, resumed)

    np.testing.assert_equal(final_state(resumed), final_state(whole))
    assert modules.fingerprint(model) == modules.fingerprint(arobust.load_model(whole))
    assert (resumed / "metrics.jsonl").read_text() == (whole / "metrics.jsonl").read_text()


@pytest.mark.slow
def test_checkpoints_and_records_come_when_they_are_due(tmp_path):
    options = {
        "train__checkpoint_every_epochs": 2,
        "train__keep_checkpoints": 9,
        "train__monitor_every_epochs": 3,
        "train__profile_steps": 2,
    }
    arobust.train(tiny_config(train__epochs=5, train__monitor_examples=8, **options), tmp_path)
    assert saved_steps(tmp_path / "checkpoints") == [6, 12, 15]
    records = files.read_json_lines(tmp_path / "metrics.jsonl")
    assert [r["step"] for r in records] == [2, 3, 4, 6, 8, 9, 10, 12, 14, 15]
    assert [r["epoch"] for r in records if {"train_robust_accuracy", "test_robust_accuracy"} <= set(r)] == [
        3,
        5,
    ]
    assert b"test_robust_accuracy" in next(tmp_path.glob("tensorboard/events.out.*")).read_bytes()
    assert len(list(tmp_path.glob("tensorboard/plugins/profile/*/perfetto_trace.json.gz"))) == 1


class FailsAtStepFive(TinyNet):
    def __init__(self):
        super().__init__()
        self.updates = nnx.BatchStat(jnp.zeros(()))

    def __call__(self, images):
        if not self.dropout.deterministic:
            self.updates[...] += 1
        return super().__call__(images) + jnp.where(self.updates[...] >= 5, jnp.nan, 0)


@pytest.mark.slow
def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_good_checkpoint(tmp_path):
    with pytest.raises(arobust.UserError, match=r"step 5: the loss is nan.*step 4 is kept"):
        arobust.train(tiny_config(**EVERY_STEP), tmp_path, model=FailsAtStepFive())
    model = arobust.load_model(f"{tmp_path}:4", into=FailsAtStepFive())
    assert model.updates[...] == 4
    assert all(np.isfinite(value).all() for value in modules.get_weights(model).values())


@pytest.mark.slow
def test_a_non_finite_loss_between_two_logs_is_found_before_the_next_save(tmp_path, monkeypatch):
    config = tiny_config(train__log_every_steps=50, train__checkpoint_every_epochs=1)
    monkeypatch.setattr(loop._Trainer, "after_step", signal_after_step(5, signal.SIGINT))
    with pytest.raises(arobust.UserError, match=r"step 5: the loss is nan.*step 3 is kept"):
        arobust.train(config, tmp_path, model=FailsAtStepFive())
    assert saved_steps(tmp_path / "checkpoints") == [3]


def test_nothing_is_read_back_between_logs(tmp_path, monkeypatch, caplog):
    """JAX's guard does not count a CPU's arrays as being elsewhere, so each way of reading one is watched too."""
    reads, array_type = [], type(jnp.zeros(1))
    value, get = array_type._value, jax.device_get
    monkeypatch.setattr(array_type, "_value", property(lambda self: reads.append(self) or value.fget(self)))
    monkeypatch.setattr(jax, "device_get", lambda tree: reads.append(tree) or get(tree))
    after_step, reads_by_step = loop._Trainer.after_step, {}

    def guarded(self, state, step, metrics):
        with jax.transfer_guard_device_to_host("allow" if step in (4, 8) else "disallow_explicit"):
            after_step(self, state, step, metrics)
        reads_by_step[step] = len(reads)
        reads.clear()

    run = loop._Trainer.run

    def guarded_run(*arguments):
        reads.clear()
        with jax.transfer_guard_device_to_host("disallow_explicit"):
            return run(*arguments)

    monkeypatch.setattr(loop._Trainer, "after_step", guarded)
    monkeypatch.setattr(loop._Trainer, "run", guarded_run)
    caplog.set_level(logging.INFO, "arobust")
    arobust.train(tiny_config(train__epochs=1, train__log_every_steps=4, data__train_examples=8 * 16), tmp_path)
    assert [step for step, count in reads_by_step.items() if count] == [4, 8] and len(reads_by_step) == 8
    assert re.search(r"waiting for input \d+% of the time", caplog.text)
    assert b"input_wait_share" in next(tmp_path.glob("tensorboard/events.out.*")).read_bytes()


def test_only_a_wait_that_leaves_the_device_idle_counts(monkeypatch):
    clock = iter([0, 1, 2, 4, 10, 10])
    monkeypatch.setattr(window, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    wait = window.InputWait()
    for has_ended in (False, True):
        with wait.measured(SimpleNamespace(is_ready=lambda has_ended=has_ended: has_ended)):
            pass
    assert wait.take_share() == 0.2
