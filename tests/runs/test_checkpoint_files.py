"""Any path that the file system takes holds a run, and no save counts until it has been read back."""

import os
import shutil

import numpy as np
import pytest

import arobust
from arobust.cli import main
from arobust.runs import checkpoint_files, plain_paths
from arobust.runtime import files
from tests.commands.helpers import exactly_robust, read, run_untrained
from tests.helpers import tiny_flags

TABLES = {"weights": {"a": np.arange(3000.0)}}
NOT_UTF8 = os.fsdecode(b"caf\xe9")


def make_folder(path):
    try:
        path.mkdir()
    except OSError:
        pytest.skip("this file system does not take that name")
    return path


@pytest.mark.parametrize("name", ["lr=[0.1]", "a\\b", "x.__lock", "gs:", "a*?b", NOT_UTF8], ids=ascii)
def test_a_checkpoint_under_an_unusual_name_reads_back_from_anywhere(tmp_path, name):
    checkpoint_files.write(make_folder(tmp_path / name) / "checkpoints", 1, TABLES, {})
    (tmp_path / name).rename(tmp_path / "plain")
    assert (tmp_path / "plain/checkpoints/1/weights/manifest.ocdbt").exists()
    np.testing.assert_equal(
        checkpoint_files.read(tmp_path / "plain/checkpoints", 1, ["weights"])["weights"], TABLES["weights"]
    )


def test_the_commands_work_under_such_a_name(tmp_path, one_device, capsys):
    run = make_folder(tmp_path / f"lr=[0.1] {NOT_UTF8}") / f"[{NOT_UTF8}]"
    assert run_untrained(run) == 0
    assert read(run / "results.json")["accuracy"]["pgd_linf"] == pytest.approx(exactly_robust(0.1), abs=1 / 32)
    assert main(["export", f"--workdir={run}", f"--output={run / 'w.safetensors'}"]) == 0
    arobust.load_weights(arobust.load_model(run), run / "w.safetensors")
    assert main(["verify", f"--workdir={run}"]) == main(["report", str(run.parent)]) == 0
    assert "[caf?]" in (run.parent / "report.csv").read_text("utf-8")


@pytest.fixture
def without_links(monkeypatch):
    monkeypatch.setattr(plain_paths, "_is_plain", lambda folder: True)


def test_what_the_first_release_saved_under_brackets_is_recovered(tmp_path, without_links, monkeypatch):
    monkeypatch.setattr(files, "FORMAT_VERSION", 1)
    folder = tmp_path / "lr=[0.1]"
    checkpoint_files._save(folder, 1, TABLES, {})
    for place in (folder, shutil.copytree(folder, tmp_path / "renamed")):
        np.testing.assert_equal(checkpoint_files.read(place, 1, ["weights"])["weights"], TABLES["weights"])


def test_a_path_that_cannot_hold_checkpoints_is_refused_before_training(tmp_path, without_links, capsys):
    run = make_folder(tmp_path / NOT_UTF8)
    assert main(["train", *tiny_flags(), f"--workdir={run}", "--verbosity=-1"]) == 2
    assert "Choose a --workdir with a plainer name" in capsys.readouterr().err
    assert not (run / "metrics.jsonl").exists()


def test_a_save_that_cannot_be_read_back_does_not_count(tmp_path, monkeypatch):
    checkpoint_files.write(tmp_path, 1, TABLES, {})
    save = checkpoint_files._save

    def save_on_a_bad_disk(directory, step, *rest):
        save(directory, step, *rest)
        for path in directory.glob(f"{step}/weights/**/d/*"):
            path.write_bytes(bytes(path.stat().st_size))

    monkeypatch.setattr(checkpoint_files, "_save", save_on_a_bad_disk)
    with pytest.raises(arobust.UserError, match="cannot be read back"):
        checkpoint_files.write(tmp_path, 2, TABLES, {})
    assert checkpoint_files.saved_steps(tmp_path) == [1]
