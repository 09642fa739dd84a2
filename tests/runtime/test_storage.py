"""Damaged checkpoints, a full disk, a read-only workdir and a want of memory."""

import errno
import json
import os
import resource
import shutil
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import arobust
from arobust.cli import main
from arobust.runs import checkpoint_files
from arobust.runs.directory import RunDirectory
from tests.helpers import TinyNet, final_state, snapshot, tiny_flags

TRAIN = ["train", *tiny_flags(train__checkpoint_every_epochs=1)]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("trained")
    assert main([*TRAIN, f"--workdir={workdir}"]) == 0
    return workdir


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


def largest_file(folder):
    return max((path for path in folder.rglob("d/*") if path.is_file()), key=lambda path: path.stat().st_size)


def flip_a_bit(folder):
    content = bytearray(largest_file(folder / "weights").read_bytes())
    content[len(content) // 2] ^= 1
    largest_file(folder / "weights").write_bytes(content)


DAMAGE = {
    "a flipped bit": flip_a_bit,
    "a short file": lambda folder: os.truncate(largest_file(folder / "weights"), 100),
    "no progress": lambda folder: shutil.rmtree(folder / "progress"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_readers_refuse_a_damaged_checkpoint_and_change_nothing(run, kind):
    expected = checkpoint_files.read(run / "checkpoints", 3, ["weights"])["weights"]["head.kernel"]
    DAMAGE[kind](run / "checkpoints/6")
    before = snapshot(run)
    with pytest.raises(arobust.UserError, match=r"is damaged(?s:.*)--checkpoint=3"):
        arobust.load_model(run)
    np.testing.assert_array_equal(arobust.load_model(f"{run}:3").head.kernel[...], expected)
    assert snapshot(run) == before


@pytest.mark.slow
def test_training_falls_back_and_keeps_the_damaged_checkpoint(run, trained, capsys):
    flip_a_bit(run / "checkpoints/6")
    damaged = sorted(snapshot(run / "checkpoints/6").values())
    assert main(["eval", f"--workdir={run}"]) == 2
    assert main(["eval", "--checkpoint=3", f"--workdir={run}"]) == 0
    assert [json.loads(path.read_text())["step"] for path in run.glob("**/results.json")] == [3]
    assert main([*TRAIN, f"--workdir={run}"]) == 0
    assert "Resuming from step 3" in capsys.readouterr().err
    assert sorted(snapshot(run / "checkpoints/damaged/6-1").values()) == damaged
    np.testing.assert_equal(final_state(run), final_state(trained))


def test_with_every_checkpoint_damaged_nothing_is_touched(run, capsys):
    for step in ("3", "6"):
        flip_a_bit(run / "checkpoints" / step)
    before = snapshot(run)
    assert main([*TRAIN, f"--workdir={run}"]) == 2
    assert "No checkpoint before it is left" in capsys.readouterr().err
    assert snapshot(run) == before


def test_a_checkpoint_that_does_not_fit_on_the_disk(run, trained, monkeypatch, capsys):
    shutil.rmtree(run / "checkpoints/6")
    write, limits = checkpoint_files.write, resource.getrlimit(resource.RLIMIT_FSIZE)

    def write_with_little_room(*arguments):
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
        try:
            write(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with monkeypatch.context() as patch:
        patch.setattr(checkpoint_files, "write", write_with_little_room)
        assert main([*TRAIN, f"--workdir={run}"]) == 2
    assert f"{os.strerror(errno.EFBIG)}.\nThe earlier ones are kept" in capsys.readouterr().err
    assert checkpoint_files.saved_steps(run / "checkpoints") == [3]
    assert main([*TRAIN, f"--workdir={run}"]) == 0
    np.testing.assert_equal(final_state(run), final_state(trained))


@pytest.mark.slow
def test_a_full_disk_leaves_earlier_results_whole(run, monkeypatch, capsys):
    assert main(["eval", f"--workdir={run}"]) == 0
    before = snapshot(run)

    def no_space(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", no_space)
    assert main(["eval", f"--workdir={run}", "--config.eval.curves"]) == 2
    assert "No space left on device" in capsys.readouterr().err
    assert snapshot(run).items() >= before.items()


def test_a_read_only_workdir():
    user = os.geteuid()
    with tempfile.TemporaryDirectory() as workdir:
        Path(workdir).chmod(0o555)
        os.seteuid(user or 65534)  # root may write anywhere
        try:
            with (
                pytest.raises(arobust.UserError, match=r"Permission denied.\nAllow writing"),
                RunDirectory.open(workdir).locked(),
            ):
                pass
        finally:
            os.seteuid(user)


class NeedsPetabytes(TinyNet):
    def __call__(self, images):
        logits = super().__call__(images)
        # XLA cannot fuse away what a loop of unknown length carries.
        huge = jnp.full((2**24, 2**24), logits[0, 0])
        return logits + jax.lax.fori_loop(0, logits.argmax(), lambda i, array: array.at[i, i].add(1), huge)[0, 0]


def test_running_out_of_device_memory(tmp_path, capsys):
    flags = tiny_flags(model__name=f"{__name__}:NeedsPetabytes", train__epochs=0, eval__norms="")
    assert main([*flags, f"--workdir={tmp_path}"]) == 2
    error = capsys.readouterr().err
    assert "Memory ran out" in error and "eval.batch_size" in error
    assert checkpoint_files.saved_steps(tmp_path / "checkpoints") == [0]
