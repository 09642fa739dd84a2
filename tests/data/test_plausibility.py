import numpy as np
import pytest

from arobust.data import Split, load_split, resizing_note
from tests.data.helpers import IMAGES, encode, pgm, write_folder

PATTERN = IMAGES[:2] > 127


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
def test_arrays_on_too_small_a_scale_load_unchanged_with_a_note(tmp_path, images, brightest):
    np.savez(tmp_path / "a.npz", x_test=images, y_test=[0, 1])
    data = load_split("custom", str(tmp_path), "test")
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
def test_files_that_decode_to_black_are_noted(tmp_path, image, brightest):
    write_folder(tmp_path, {f"train/{name}/1.png": encode(image) for name in "ab"})
    (note,) = load_split("custom", str(tmp_path), "train").warnings
    assert f"train images are almost black: the brightest value in 2 of them is {brightest} of 255" in note


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (["train/cat/1.pgm", "train/dog/1.pgm"], "only one class, 'train'"),
        (["cat/1.pgm", "Cat /1.pgm"], "'Cat ' and 'cat'"),
    ],
)
def test_suspect_classes_are_noted(tmp_path, files, expected):
    write_folder(tmp_path / "train", dict.fromkeys(files, pgm(200)))
    (note,) = load_split("custom", str(tmp_path), "train").warnings
    assert expected in note


class Photographs:
    """Black images whose short sides repeat `sides`. It counts how many are read."""

    def __init__(self, sides):
        self.sides, self.read = sides, 0

    def __len__(self):
        return 3001

    def __getitem__(self, row):
        self.read += 1
        return np.zeros((500, self.sides[row % len(self.sides)], 3), np.uint8)


@pytest.mark.parametrize(
    ("sides", "size", "crop_fraction", "expected"),
    [
        ([32], 32, 1, None),
        ([64], 32, 1, None),
        ([28], 32, 1, "The images are enlarged from about 28 to 32 pixels"),
        ([32], 32, 0.875, "The images are enlarged from about 32 to 36 pixels"),
        ([256], 224, 0.875, None),
        ([375] * 6 + [120], 224, 0.875, None),
        ([375, 64, 64], 224, 0.875, "About 67% of the images are enlarged from about 64 to 256 pixels"),
    ],
)
def test_enlarging_is_noted_unless_few_images_need_it(sides, size, crop_fraction, expected):
    images = Photographs(sides)
    note = resizing_note(Split(images, np.zeros(len(images), np.int32), ("a",)), size, crop_fraction)
    assert (note is None) == (expected is None)
    assert note is None or (note.text.startswith(expected) and f"enlarged {size}x{size} images" in note.text)
    assert images.read == 30
