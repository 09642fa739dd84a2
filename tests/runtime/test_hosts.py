"""Two real processes on loopback, with two devices each, against this process with its four."""

import re
import shutil
import socket
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from arobust.cli import main
from arobust.runs.checkpoint_files import saved_steps
from arobust.runtime import files, hosts, rendezvous, stopping
from tests.helpers import final_state, relative_error, results_and_folder, tiny_flags, verdicts

pytestmark = pytest.mark.on_cpu

# SGD, since Adam magnifies rounding. The network has batch norm and dropout.
FLAGS = tiny_flags(
    optimizer__name="sgd",
    optimizer__learning_rate=0.3,
    attack__eps=0.02,
    train__checkpoint_every_epochs=1,
    data__augmentation="flip",
    train__monitor_every_epochs=2,
    train__monitor_examples=32,
    eval__examples=61,
    eval__eps__linf=0.02,
)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("alone")
    assert main([*FLAGS, f"--workdir={workdir}"]) == 0
    return workdir


@pytest.fixture
def on_two_hosts(start, tmp_path):
    """Gives the two exit statuses and the two outputs."""

    def run(words, workdir, *, signals=("", ""), on_second=(), **environment):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        words = [*words, f"--coordinator_address={address}", "--num_processes=2"]
        elsewhere = tmp_path / "unshared"
        folders = (elsewhere, workdir) if environment.get("SECOND_LEADS") else (workdir, elsewhere)
        children = [
            start(*words, f"--process_id={i}", f"--workdir={folder}", *more, devices=2, SIGNAL_AT=at, **environment)
            for i, (folder, more, at) in enumerate(zip(folders, ((), on_second), signals, strict=True))
        ]
        outputs = [child.communicate(timeout=400)[0] for child in children]
        print(*outputs, sep="\n----\n")
        assert not elsewhere.exists()
        return [child.returncode for child in children], outputs

    return run


def assert_same_run(workdir, expected):
    for table in ("step", "weights", "optimizer"):
        assert relative_error(final_state(workdir)[table], final_state(expected)[table]) < 1e-5
    records = files.read_json_lines(expected / "metrics.jsonl")
    assert files.read_json_lines(workdir / "metrics.jsonl") == [pytest.approx(record, rel=1e-4) for record in records]
    np.testing.assert_equal(verdicts(workdir), verdicts(expected))


@pytest.mark.slow
def test_two_hosts_train_and_evaluate_as_one(on_two_hosts, alone, tmp_path):
    statuses, outputs = on_two_hosts(FLAGS, tmp_path / "run")
    assert statuses == [0, 0]
    assert ["Worst case" in output for output in outputs] == [True, False]
    assert_same_run(tmp_path / "run", alone)
    results = results_and_folder(tmp_path / "run")[0]
    assert results["devices"] == "4 x cpu"
    assert 0 < results["accuracy"]["pgd_linf"] < results["accuracy"]["clean"]
    assert main(["verify", f"--workdir={tmp_path / 'run'}"]) == 0


@pytest.mark.exhaustive
def test_two_hosts_resume_an_evaluation_with_curves_and_corruptions(on_two_hosts, alone, tmp_path, monkeypatch):
    flags = ["eval", "--config.eval.suite=fast", "--config.eval.curves", "--config.eval.corruptions"]
    one, two = (shutil.copytree(alone, tmp_path / name) for name in ("one", "two"))
    assert main([*flags, f"--workdir={one}"]) == 0
    with monkeypatch.context() as patch:
        looks = iter(range(100))
        patch.setattr(stopping, "received", lambda: 15 * (next(looks) > 8))
        assert main([*flags, f"--workdir={two}"]) == 143
    assert list(two.glob("evaluations/fast-*/progress/fast_linf.npz"))
    assert on_two_hosts(flags, two)[0] == [0, 0]
    for name in ("verdicts.npz", "curves.npz", "corruptions_regenerated.npz"):
        np.testing.assert_equal(*(files.read_arrays(next(run.glob(f"*/fast-*/{name}"))) for run in (one, two)))
    assert main(["verify", f"--workdir={two}"]) == 0


@pytest.mark.slow
def test_a_signal_to_one_host_stops_both_and_one_process_finishes(on_two_hosts, alone, tmp_path):
    statuses, outputs = on_two_hosts(FLAGS, tmp_path / "run", signals=("", "4:SIGTERM"))
    assert statuses == [143, 143]
    assert all("Stopped." in output for output in outputs)
    assert saved_steps(tmp_path / "run/checkpoints") == [3, 4]
    assert main([*FLAGS, f"--workdir={tmp_path / 'run'}"]) == 0
    assert_same_run(tmp_path / "run", alone)


@pytest.mark.slow
@pytest.mark.parametrize("second_leads", ["", "1"])
def test_no_host_leaves_before_a_slow_save_has_ended(on_two_hosts, tmp_path, second_leads):
    flags = [*FLAGS, "--config.train.checkpoint_every_epochs=9"]
    options = {"SAVE_SECONDS": "8", "SECOND_LEADS": second_leads}  # longer than a failed host waits for the others
    statuses, outputs = on_two_hosts(flags, tmp_path / "run", signals=("2:SIGTERM", ""), **options)
    assert statuses == [143, 143] and final_state(tmp_path / "run")["step"] == 2
    saved, left = (list(map(float, re.findall(rf"{word} at (\S+)", "".join(outputs)))) for word in ("Saved", "Left"))
    assert len(left) == 2 and min(left) > max(saved)
    assert all("Compilation cache: False" in output for output in outputs)


@pytest.mark.exhaustive
def test_killing_either_host_leaves_a_run_that_resumes(on_two_hosts, alone, tmp_path):
    flags = [*FLAGS, "--config.train.checkpoint_every_minutes=1e-9"]
    statuses, outputs = on_two_hosts(flags, tmp_path / "run", signals=("", "2:SIGKILL"))
    assert statuses == [2, -9]
    assert (
        "Another host may have stopped" in outputs[0] and "gloo" in outputs[0].lower() and "Traceback" not in outputs[0]
    )
    statuses, outputs = on_two_hosts(flags, tmp_path / "run", signals=("5:SIGKILL", ""))
    assert statuses[0] == -9 and statuses[1] != 0
    assert "Resuming from step 1" in outputs[0]
    assert re.search("Another host may have stopped|distributed service", outputs[1])  # JAX's own notice may come first
    assert on_two_hosts(flags, tmp_path / "run")[0] == [0, 0]
    assert_same_run(tmp_path / "run", alone)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flag", "message"),
    [("--config.seed=1", "disagree about seed"), ("--config.model.name=nowhere:net", "Cannot import")],
)
def test_one_hosts_mistake_is_told_on_both(on_two_hosts, tmp_path, flag, message):
    statuses, outputs = on_two_hosts(FLAGS, tmp_path / "run", on_second=[flag])
    assert statuses == [2, 2]
    assert all(message in output and "Traceback" not in output for output in outputs)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("given", "detection", "bound"),
    [
        ({"cluster": "slurm"}, "slurm", None),
        ({"address": "127.0.0.1:1234", "processes": 2, "process_id": 0}, "deactivate", "127.0.0.1:1234"),
        ({"address": "node0:1234", "processes": 2, "process_id": 1}, "deactivate", None),
    ],
)
def test_a_cluster_is_detected_only_on_request(monkeypatch, given, detection, bound):
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **options: calls.append(options))
    hosts.join(**dict.fromkeys(("cluster", "address", "processes", "process_id")) | given)
    assert calls == [
        {"cluster_detection_method": detection, "coordinator_bind_address": bound, "local_device_ids": None}
    ]


@pytest.mark.parametrize(
    ("visible", "tasks", "more", "expected"),
    [
        ("0,1,2,3", 8, {}, [2]),  # --gres=gpu:4 --ntasks-per-node=4
        ("2", 8, {"SLURM_GPUS_PER_TASK": "1"}, [0]),
        ("0,1,2,3", 2, {"SLURM_LOCALID": "0"}, [0, 1, 2, 3]),
        ("4,5", 8, {"SLURM_GPUS_PER_TASK": "h100:2"}, [0, 1]),
        ("0,1,2,3", 4, {"SLURM_LOCALID": "1"}, [2, 3]),
        ("0,1,2,3", 8, {"JAX_LOCAL_DEVICE_IDS": "3"}, None),
        ("", 8, {}, None),
    ],
)
def test_each_slurm_task_gets_its_own_gpus(monkeypatch, visible, tasks, more, expected):
    job = {"CUDA_VISIBLE_DEVICES": visible, "SLURM_NTASKS": tasks, "SLURM_STEP_NUM_NODES": 2, "SLURM_LOCALID": 2}
    for name, value in (job | more).items():
        monkeypatch.setenv(name, str(value))
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **options: calls.append(options))
    hosts.join(cluster="slurm", address=None, processes=None, process_id=None)
    assert calls[0]["local_device_ids"] == expected


def test_a_pod_that_was_not_joined_is_refused(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(jax, "process_count", lambda: 4)
    assert main([*FLAGS, f"--workdir={tmp_path}"]) == 2
    assert "one of 4 in a pod" in capsys.readouterr().err


def test_hosts_talk_about_once_a_second_however_short_their_steps(monkeypatch):
    clock, meetings = [0.0], []
    monkeypatch.setattr(rendezvous, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(hosts, "count", lambda: 2)
    monkeypatch.setattr(hosts, "highest", lambda *numbers: meetings.append(clock[0]) or numbers)
    meeting = rendezvous.Rendezvous()
    for step in range(1, 641):
        clock[0] = step / 64
        meeting.all_reduce()
    assert np.diff(meetings)[-8:].tolist() == [1] * 8 and len(meetings) < 17
