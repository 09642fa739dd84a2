"""Numbered classes are in numeric order, but a network that was trained in text order keeps that."""

import numpy as np
import pytest
from PIL import Image

from arobust.cli import main
from arobust.runs.directory import RunDirectory
from arobust.weights import starting_weights
from tests.commands.helpers import class_means, read, run_untrained
from tests.helpers import verdicts

pytestmark = pytest.mark.usefixtures("one_device")

NUMERIC = [str(number) for number in range(6, 16)]


def write_folders(root, names):
    """One test image of each class: the class's mean digit, which NearestMean gets right."""
    for name, mean in zip(names, class_means(), strict=True):
        (folder := root / "test" / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(255 * mean.reshape(8, 8, 3))).save(folder / "0.png")
    return "--config.data.name=custom", f"--config.data.dir={root}"


@pytest.mark.slow
def test_a_new_run_has_numeric_order_and_a_stored_one_its_own(tmp_path, monkeypatch):
    assert (
        run_untrained(
            tmp_path / "new", *write_folders(tmp_path / "numeric", NUMERIC), "--config.data.class_order=numeric"
        )
        == 0
    )
    assert read(tmp_path / "new/run.json")["class_names"] == NUMERIC
    assert read(tmp_path / "new/results.json")["accuracy"]["clean"] == 1

    old, flags = tmp_path / "old", write_folders(tmp_path / "text", sorted(NUMERIC))
    with monkeypatch.context() as patch:  # starts it as arobust 0.1 did
        patch.setattr(RunDirectory, "known_class_names", lambda run: sorted(NUMERIC))
        patch.setattr(starting_weights, "_refuse_to_guess", lambda *_: None)
        assert run_untrained(old, *flags) == 0
    assert main(["export", f"--workdir={old}", f"--output={old}.safetensors"]) == 0
    assert run_untrained(old, *flags) == main(["eval", f"--workdir={old}"]) == main(["verify", f"--workdir={old}"]) == 0
    assert run_untrained(tmp_path / "again", *flags, f"--config.model.weights={old}.safetensors") == 0
    for run in (old, tmp_path / "again"):
        assert read(run / "run.json")["class_names"] == sorted(NUMERIC)
        assert read(run / "results.json")["accuracy"]["clean"] == 1


def test_a_list_chooses_the_test_images(tmp_path):
    (tmp_path / "list.txt").write_text("15/0.png\n7/0.png\n")
    flags = *write_folders(tmp_path / "data", NUMERIC), f"--config.data.test_list={tmp_path / 'list.txt'}"
    assert (
        run_untrained(tmp_path / "run", *flags, "--noconfig.data.exif_rotation", "--config.data.class_order=numeric")
        == 0
    )
    assert verdicts(tmp_path / "run")["label"].tolist() == [9, 1]
    assert main(["verify", f"--workdir={tmp_path / 'run'}"]) == 0
