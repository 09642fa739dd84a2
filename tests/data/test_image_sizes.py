import numpy as np
import pytest

from arobust import load_data
from arobust.data import EvaluationImages, Split, own_size, resizing_note
from tests.data.helpers import encode, write_folder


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


@pytest.mark.parametrize(
    ("side", "crop_fraction", "expected"),
    [(32, 1, 32), (160, 0.875, 140), (32, 0.95, 31), (224, 0.875, 196), (256, 0.875, 224)],
)
def test_at_their_own_size_images_are_only_cropped(side, crop_fraction, expected):
    images = np.random.default_rng(0).integers(256, size=(1, side, side + 9, 3), dtype=np.uint8)
    split = Split(images, np.zeros(1, np.int32), ("a",))
    assert own_size(split, 224, crop_fraction) == expected
    top, left = round((side - expected) / 2), round((side + 9 - expected) / 2)
    seen = EvaluationImages(split, expected, crop_fraction, interpolation="bicubic").as_bytes(0)
    np.testing.assert_array_equal(seen, images[0, top : top + expected, left : left + expected])
    assert resizing_note(split, expected, crop_fraction) is None


@pytest.mark.parametrize(("sides", "expected"), [([375] * 6 + [120], 224), ([375, 64, 64], 56), ([39], 34)])
def test_the_own_size_does_not_enlarge_the_median_image(sides, expected):
    assert own_size(Split(Photographs(sides), np.zeros(3001, np.int32), ("a",)), 224, 0.875) == expected


@pytest.mark.parametrize(
    ("sides", "expected"), [([28, 32, 32], 28), ([4, 32, 32, 30], 30), ([300, 300], 300), ([300, 100, 280], 224)]
)
def test_load_data_does_not_enlarge_small_images(tmp_path, sides, expected):
    files = {f"val/{n}/1.png": encode(np.full((side, side), 200, np.uint8)) for n, side in enumerate(sides)}
    images, _ = load_data("custom", directory=write_folder(tmp_path, files))
    assert images.shape == (len(sides), expected, expected, 3)
