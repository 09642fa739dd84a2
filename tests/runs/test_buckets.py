"""Runs at gs:// paths. The bucket is a file system in memory, behind fsspec's interface as gcsfs is."""

import contextlib
import json
import re
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import ClassVar

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import arobust
from arobust.adapters import modules
from arobust.cli import main
from arobust.runs import buckets, checkpoint_files
from arobust.runs.directory import RunDirectory
from arobust.training import checkpoints
from tests.helpers import final_state, tiny_config, tiny_flags

URL = "gs://bucket/runs/one"
FLAGS = [*tiny_flags(train__epochs=3, train__checkpoint_every_epochs=1, train__keep_checkpoints=1), f"--workdir={URL}"]


class Bucket(MemoryFileSystem):
    """`history` has its contents before each change."""

    store: ClassVar = {}
    pseudo_dirs: ClassVar = [""]
    history: ClassVar = []

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("gs:/"))

    def _open(self, path, mode="rb", **options):
        if "w" in mode:
            self.history.append(dict(self.store))
        return super()._open(path, mode, **options)

    def mkdirs(self, path, exist_ok=False):
        """A bucket has no folders."""

    def rm_file(self, path):
        self.history.append(dict(self.store))
        super().rm_file(path)

    def go_back_to(self, contents):
        self.store.clear()
        self.store.update(contents)


@pytest.fixture(autouse=True)
def bucket(monkeypatch, tmp_path):
    bucket = Bucket()
    bucket.store.clear()
    bucket.history.clear()
    monkeypatch.setattr(fsspec, "filesystem", lambda protocol: bucket)
    monkeypatch.setattr(buckets, "time", SimpleNamespace(**vars(time) | {"sleep": lambda seconds: None}))
    monkeypatch.chdir(tmp_path)
    return bucket


@pytest.mark.slow
def test_a_run_in_a_bucket_survives_a_kill_at_any_point_of_sending(bucket, tmp_path, capsys):
    assert main(FLAGS) == 0
    assert f"Report:  {URL}/report.html" in capsys.readouterr().out
    assert json.loads(bucket.cat(f"{URL}/results.json"))["step"] == 9
    assert [Path(name).name for name in bucket.ls(f"{URL}/checkpoints", detail=False)] == ["9"]
    assert list(tmp_path.iterdir()) == []
    assert main(["verify", f"--workdir={URL}"]) == 0
    finished, history, newest = RunDirectory.open(URL), list(bucket.history), []

    for contents in history:
        bucket.go_back_to(contents)
        run = RunDirectory.open(URL)
        steps = checkpoint_files.saved_steps(run.checkpoints)
        newest.append(max(steps, default=0))
        for step in steps:
            for name in ("weights", "optimizer"):
                assert (run.checkpoints / str(step) / name / "manifest.ocdbt").exists()
        assert not run.is_started() or run.read_metadata()
        assert not steps or run.is_started()
        for results in run.path.glob("evaluations/*/results.json"):
            assert len(list(results.parent.rglob("*"))) == len(list(finished.path.glob("evaluations/*/**/*")))
    assert newest == sorted(newest) and set(newest) == {0, 3, 6, 9}

    bucket.go_back_to(history[newest.index(6) - 3])  # with step 6 half sent
    assert main(FLAGS) == 0
    assert "Resuming from step 3" in capsys.readouterr().err
    resumed = RunDirectory.open(URL)
    np.testing.assert_equal(final_state(resumed.path), final_state(finished.path))
    assert modules.fingerprint(arobust.load_model(URL)) == finished.evaluations.read_main().weights_sha256


def test_a_second_process_is_refused_while_the_first_renews_its_lease(bucket, monkeypatch):
    def until_renewed(seconds):
        before = len(bucket.history)
        while len(bucket.history) < before + 2:
            time.sleep(0.01)

    monkeypatch.setattr(buckets, "_RENEWAL_SECONDS", 0.02)
    monkeypatch.setattr(buckets.time, "sleep", until_renewed)
    with RunDirectory.open_to_write(URL), pytest.raises(arobust.UserError, match="Another process is using gs://"):
        RunDirectory.open_to_write(URL).__enter__()
    assert not bucket.store


@pytest.mark.parametrize(
    "left_behind", [[], [".lease"], [".lease", ".lease.takeover"]], ids=["free", "expired", "twice"]
)
def test_only_one_of_two_processes_that_race_gets_the_lease(bucket, monkeypatch, left_behind):
    for name in left_behind:
        bucket.pipe(f"{URL}/{name}", b"of a killed process")
    racing, atomic, open_file = threading.Event(), threading.Lock(), Bucket._open
    both_ready = threading.Barrier(2, racing.set, timeout=10)

    def write_at_the_same_time(self, path, mode="rb", **options):
        if not racing.is_set() and ("w" in mode or ("x" in mode and not self.exists(path))):
            both_ready.wait()
        with atomic:
            return open_file(self, path, mode, **options)

    monkeypatch.setattr(Bucket, "_open", write_at_the_same_time)
    monkeypatch.setattr(buckets, "_RENEWAL_SECONDS", 0.02)
    monkeypatch.setattr(buckets.time, "sleep", lambda seconds: time.sleep(0.2 * racing.is_set()))
    with contextlib.ExitStack() as held, ThreadPoolExecutor(2) as pool:
        takers = [pool.submit(held.enter_context, buckets.LocalCopy.create(URL).leased()) for _ in range(2)]
        (refusal,) = filter(None, (taker.exception() for taker in takers))
        assert "Another process is using" in str(refusal)
    assert not bucket.store


def test_a_process_that_slept_through_its_lease_stops_and_keeps_its_work(bucket):
    first, second = buckets.LocalCopy.create(URL), buckets.LocalCopy.create(URL)
    first.path.mkdir()
    (first.path / "results.json").write_text("mine")
    with first.leased(), second.leased(), pytest.raises(arobust.UserError, match="taken over") as caught:
        first.send()
    kept = Path(re.search(r"kept in (.*)\.$", str(caught.value))[1])
    assert not bucket.exists(f"{URL}/results.json")
    del first, caught
    assert (kept / "results.json").read_text() == "mine"
    shutil.rmtree(kept.parent)


@pytest.mark.parametrize(
    ("error", "message"), [(ImportError(), "pip install gcsfs"), (OSError("Forbidden"), "Forbidden\nCheck the bucket")]
)
def test_a_bucket_out_of_reach_is_explained(monkeypatch, capsys, error, message):
    def fail(name):
        raise error

    monkeypatch.setattr(fsspec, "filesystem", fail)
    assert main(FLAGS) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("words", [["report", URL], ["sweep", "--study=quickstart", f"--workdir={URL}"]])
def test_commands_that_need_local_paths_say_so(words, capsys):
    assert main(words) == 2
    assert "must be a local path" in capsys.readouterr().err


def test_a_writer_holds_the_lease_before_it_fetches(bucket, monkeypatch):
    bucket.pipe(f"{URL}/config.json", b"{}")
    was_leased, get_file = [], Bucket.get_file
    monkeypatch.setattr(
        Bucket, "get_file", lambda *ends: was_leased.append(bucket.exists(f"{URL}/.lease")) or get_file(*ends)
    )
    for command in (FLAGS, ["eval", f"--workdir={URL}"], ["analyze", f"--workdir={URL}", "--config.seed=1"]):
        assert main(command) == 2
        assert not bucket.exists(f"{URL}/.lease")
    assert was_leased == [True] * 3


def test_the_temporary_files_of_an_earlier_release_are_deleted(bucket):
    for name in ("mine", ".upload", ".upload-0123"):
        bucket.pipe(f"{URL}/checkpoints/notes/{name}", b"text")
    with RunDirectory.open_to_write(URL) as run, run.locked():
        pass
    assert [Path(name).name for name in bucket.find(f"{URL}/checkpoints")] == ["mine"]


@pytest.mark.slow
def test_training_does_not_wait_for_each_epochs_upload(monkeypatch):
    send, ended = buckets.LocalCopy.send, threading.Event()

    def send_slowly(self):
        assert not checkpoint_files.saved_steps(self.path / "checkpoints") or ended.wait(60)
        send(self)

    monkeypatch.setattr(buckets.LocalCopy, "send", send_slowly)
    monkeypatch.setattr(checkpoints, "_SLOW_UPLOAD_SECONDS", -1)
    config = tiny_config(train__epochs=4, train__checkpoint_every_epochs=1, train__keep_checkpoints=9)
    arobust.train(config, URL, callback=lambda record: record["step"] == 12 and ended.set())
    run = RunDirectory.open(URL)
    assert checkpoint_files.saved_steps(run.checkpoints) == [3, 12]
