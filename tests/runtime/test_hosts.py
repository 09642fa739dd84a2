"""Two real processes on loopback, with two devices each, against this process with its four."""

import re
import shutil
import socket

import jax
import numpy as np
import pytest

from arobust.cli import main
from arobust.runs.checkpoint_files import saved_steps
from arobust.runtime import files, hosts, stopping
from tests.helpers import final_state, relative_error, results_and_folder, tiny_flags, verdicts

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

    def run(words, workdir, *, signals=("", ""), on_second=()):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        words = [*words, f"--coordinator_address={address}", "--num_processes=2"]
        elsewhere = tmp_path / "unshared"
        children = [
            start(*words, "--process_id=0", f"--workdir={workdir}", devices=2, SIGNAL_AT=signals[0]),
            start(*words, "--process_id=1", f"--workdir={elsewhere}", *on_second, devices=2, SIGNAL_AT=signals[1]),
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


@pytest.mark.slow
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
    assert calls == [{"cluster_detection_method": detection, "coordinator_bind_address": bound}]
