"""The worker processes, as a user's script meets them."""

import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from arobust.cli import main
from arobust.data import workers
from arobust.runs.checkpoint_files import saved_steps
from arobust.runtime import files
from tests.helpers import ROOT, final_state, tiny_flags

UNGUARDED = """
import os, signal, time, jax, numpy as np
from arobust.data import workers
print("started", flush=True)
table = np.arange(10_000)
def make(index):
    from jax._src import xla_bridge
    is_harmless = jax.config.jax_platforms == "cpu" and not xla_bridge.backends_are_initialized()
    is_harmless &= signal.SIGTERM in signal.pthread_sigmask(signal.SIG_BLOCK, ())
    return np.array([table[index], os.getpid(), is_harmless, table.flags.writeable])
stream = workers.stream(make, range(3, 10_000), 2)
print(*np.concatenate([next(stream) for _ in range(4)]), flush=True)
time.sleep(100)
"""


def is_alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return state.strip()[:1] not in ("", "Z")


@pytest.mark.slow
def test_workers_of_an_unguarded_script_share_its_arrays_claim_no_device_and_die_with_it(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED)
    environment = os.environ | {"PYTHONPATH": str(ROOT), "TMPDIR": str(tmp_path), "JAX_PLATFORMS": ""}
    with subprocess.Popen([sys.executable, tmp_path / "script.py"], stdout=subprocess.PIPE, env=environment) as script:
        first, second = script.stdout.readline(), script.stdout.readline()
        script.kill()
    values, pids, harmless, writeable = np.array(second.split(), int).reshape(4, 4).T
    assert first == b"started\n" and values.tolist() == [3, 4, 5, 6] and harmless.all() and not writeable.any()
    assert len({script.pid, *pids}) == 3
    deadline = time.monotonic() + 30
    while any(map(is_alive, pids)) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not any(map(is_alive, pids)) and not list(tmp_path.glob("arobust-input-*"))


@pytest.mark.slow
def test_a_signal_to_the_whole_group_still_ends_in_a_checkpoint(tmp_path):
    flags = [*tiny_flags(train__epochs=10_000, data__workers=2), f"--workdir={tmp_path}"]
    options = {"stderr": subprocess.PIPE, "text": True, "start_new_session": True, "cwd": ROOT}
    with subprocess.Popen([sys.executable, "-m", "arobust", *flags], **options) as run:
        next(line for line in run.stderr if line.startswith("Epoch 2 "))
        os.killpg(run.pid, signal.SIGTERM)
        rest = run.stderr.read()
    assert run.returncode == 143 and saved_steps(tmp_path / "checkpoints")[-1] >= 6
    assert rest.endswith("carries on from what was last saved.\n") and "Traceback" not in rest


@pytest.mark.slow
def test_workers_change_neither_training_on_extra_images_nor_corruptions(tmp_path):
    rng = np.random.default_rng(0)
    extra = {"image": rng.integers(256, size=(50, 8, 8, 3), dtype=np.uint8), "label": rng.integers(10, size=50)}
    np.savez_compressed(tmp_path / "extra.npz", **extra)
    flags = tiny_flags(data__extra=tmp_path / "extra.npz", data__extra_fraction=0.5, eval__corruptions=True)
    assert main([*flags, f"--workdir={tmp_path / 'thread'}"]) == 0
    assert main([*flags, f"--workdir={tmp_path / 'processes'}", "--config.data.workers=2"]) == 0
    thread, processes = (
        (final_state(run), files.read_arrays(next(run.glob("evaluations/*/corruptions_regenerated.npz"))))
        for run in (tmp_path / "thread", tmp_path / "processes")
    )
    np.testing.assert_equal(processes, thread)


@pytest.mark.slow
def test_a_worker_that_dies_is_explained():
    with pytest.raises(workers.UserError, match=r"has died.*\n.*data\.workers"):
        list(workers.stream(lambda index: np.zeros(400_000, np.uint8) if index < 3 else os._exit(9), range(5), 1))


@pytest.mark.parametrize(
    ("images", "size", "on_accelerator", "expected"),
    [(1300, 8, True, 0), (50_000, 32, True, 8), (50_000, 224, True, 15), (50_000, 32, False, 4)],
)
def test_the_number_of_workers_follows_the_work(monkeypatch, images, size, on_accelerator, expected):
    monkeypatch.setattr(workers, "usable_cores", lambda: 16)
    assert workers.choose_count(images, size, feeds_accelerator=on_accelerator) == expected
