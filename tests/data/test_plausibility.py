import numpy as np
import pytest

from arobust.data import load_split
from arobust.errors import UserError
from tests.data.helpers import IMAGES, encode, pgm, write_folder

PATTERN = IMAGES[:2] > 127


def load(folder, split, refusal):
    """Loads a split. If there is a `refusal`, checks that first, and then loads it as for a run that has begun."""
    if refusal:
        with pytest.raises(UserError, match=refusal):
            load_split("custom", str(folder), split)
    return load_split("custom", str(folder), split, strict=not refusal)


@pytest.mark.parametrize(
    ("images", "brightest"),
    [
        (PATTERN.astype(np.uint8), 1),
        (PATTERN.astype(np.int64) * 16, 16),
        (PATTERN / 255, 1),
        (PATTERN, None),
        (PATTERN.astype(np.float32), None),
        (np.stack([IMAGES[0] * 0, IMAGES[1]]), None),
    ],
)
def test_arrays_on_too_small_a_scale_are_refused_or_noted(tmp_path, images, brightest):
    np.savez(tmp_path / "a.npz", x_test=images, y_test=[0, 1])
    data = load(tmp_path, "test", brightest == 1 and "white is 255")
    assert data.images.max() == (brightest or 255)
    assert [f"is {brightest} of 255" in note for note in data.warnings] == ([True] if brightest else [])


@pytest.mark.parametrize(
    ("image", "brightest"),
    [
        (PATTERN[0].astype(np.uint8), 1),
        (PATTERN[0, ..., 0].astype(np.uint16) * 4095, 16),
        (np.dstack([IMAGES[0] * 0, IMAGES[0, ..., 0]]), 0),
    ],
    ids=["0 and 1", "12 bits", "drawn in alpha"],
)
def test_files_that_decode_to_black_are_refused_or_noted(tmp_path, image, brightest):
    write_folder(tmp_path, {f"train/{name}/1.png": encode(image) for name in "ab"})
    (note,) = load(tmp_path, "train", brightest <= 1 and "white is 255").warnings
    assert f"train images are almost black: the brightest value in 2 of them is {brightest} of 255" in note


@pytest.mark.parametrize(
    ("files", "expected", "refusal"),
    [
        (["train/cat/1.pgm", "train/dog/1.pgm"], "only one class, 'train'", "Put the class folders directly"),
        (["cat/1.pgm", "Cat /1.pgm"], "'Cat ' and 'cat'", None),
        (["cat/1.pgm", "cat /1.pgm"], "'cat' and 'cat '", "Merge them"),
    ],
)
def test_suspect_classes_are_refused_or_noted(tmp_path, files, expected, refusal):
    write_folder(tmp_path / "train", dict.fromkeys(files, pgm(200)))
    (note,) = load(tmp_path, "train", refusal).warnings
    assert expected in note
