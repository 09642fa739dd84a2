import numpy as np
import pytest

from arobust import load_data
from arobust.data import EvaluationImages, load_split
from arobust.data.formats import npz
from arobust.errors import UserError
from tests.data.helpers import IMAGES

RGB = IMAGES[:4, :5, :6]
GRAY = np.repeat(RGB[..., :1], 3, axis=-1)
GOOD = {"x_train": RGB, "y_train": [2, 0, 1, 2], "x_test": RGB[::-1], "y_test": [1, 0, 0, 1]}


def load(folder, split="test", strict=True, **changes):
    np.savez(folder / "my data.npz", **{key: value for key, value in (GOOD | changes).items() if value is not None})
    return load_split("custom", str(folder), split, strict=strict)


@pytest.mark.parametrize(
    "names",
    [
        "x_train y_train x_test y_test",
        "train_images train_labels test_images test_labels",
        "X_train Y_train X_val y_val",
    ],
)
def test_usual_names(tmp_path, names):
    np.savez_compressed(tmp_path / "a.npz", **dict(zip(names.split(), GOOD.values(), strict=True)))
    for path in (tmp_path, tmp_path / "a.npz"):
        for split in ("train", "test"):
            data = load_split("custom", str(path), split)
            np.testing.assert_array_equal(data.images, GOOD[f"x_{split}"], strict=True)
            assert (data.labels.tolist(), data.class_names) == (GOOD[f"y_{split}"], ("0", "1", "2"))


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        (RGB / 255, RGB),
        ((RGB / 255).astype(np.float16), RGB),
        (RGB.astype(np.int64), RGB),
        (RGB.transpose(0, 3, 1, 2), RGB),
        (RGB[..., 0], GRAY),
        (RGB[..., :1], GRAY),
        (RGB[:, None, ..., 0] / 255, GRAY),
    ],
)
def test_forms_of_images(tmp_path, stored, expected):
    data = load(tmp_path, x_test=stored)
    np.testing.assert_array_equal(data.images, expected, strict=True)
    assert EvaluationImages(data.first(3), 8)[:].shape == (3, 8, 8, 3)
    assert data.unrounded is None


@pytest.mark.parametrize("channels", [1, 3])
def test_float_test_images_are_not_rounded_unless_a_run_began_so(tmp_path, channels):
    stored = np.random.default_rng(0).random((4, 8, 8, channels), np.float32)
    floats = np.broadcast_to(stored, (4, 8, 8, 3))
    data, old = load(tmp_path, x_test=stored), load(tmp_path, x_test=stored, strict=False)
    np.testing.assert_array_equal(load_data("custom", directory=tmp_path)[0], floats, strict=True)
    np.testing.assert_array_equal(EvaluationImages(data.first(3), 8)[2], floats[2], strict=True)
    np.testing.assert_array_equal(EvaluationImages(data, 6, 0.75)[:], floats[:, 1:7, 1:7])
    np.testing.assert_allclose(EvaluationImages(data, 5)[:], EvaluationImages(old, 5)[:], atol=1.5 / 255)
    rounded = load(tmp_path, x_test=np.rint(floats * 255).astype(np.uint8))
    np.testing.assert_array_equal(EvaluationImages(old, 8)[:], EvaluationImages(rounded, 8)[:])
    assert old.fingerprint() == rounded.fingerprint() != data.fingerprint()


@pytest.mark.parametrize(
    "labels",
    [
        [[1], [0], [0], [1]],
        [[1, 0, 0, 1]],
        [[[1]], [[0]], [[0]], [[1]]],
        [1.0, 0.0, 0.0, 1.0],
        [True, False, False, True],
    ],
)
def test_forms_of_labels(tmp_path, labels):
    np.testing.assert_array_equal(load(tmp_path, y_test=labels).labels, np.int32([1, 0, 0, 1]), strict=True)


@pytest.mark.parametrize(
    ("changes", "split", "note"),
    [
        (
            {"y_train": [1, 2, 3, 3]},
            "train",
            "4 classes, but y_train has no example of the class 0. If the labels count",
        ),
        (
            {"y_train": [1, 2, 3, 3]},
            "test",
            "4 classes, but y_train has no example of the class 0. If the labels count",
        ),
        ({"x_train": None, "y_test": [1, 2, 2, 1]}, "test", "3 classes, but y_test has no example of the class 0."),
        ({"y_train": [0, 255, 0, 255]}, "train", "no example of the class 1, 2, 3, 4, 5 and 249 more. Number them"),
        ({"class_names": list("abcd")}, "train", "4 classes, but y_train has no example of the class 3."),
        ({}, "test", None),
    ],
)
def test_classes_without_examples_are_refused_unless_named_or_else_noted(tmp_path, changes, split, note):
    is_refused = note and "class_names" not in changes
    if is_refused:
        with pytest.raises(UserError, match=f"{note}.*\n.*class_names"):
            load(tmp_path, split, **changes)
        load(tmp_path, split, class_names=np.arange(256), **changes)
    data = load(tmp_path, split, strict=not is_refused, **changes)
    assert data.labels.tolist() == (GOOD | changes)[f"y_{split}"]
    assert [note in each for each in data.warnings] == ([True] if note else [])


@pytest.mark.parametrize("names", [["zèbre", "ant"], ["zèbre".encode(), b"ant"]])
def test_class_names_without_training_arrays(tmp_path, names):
    assert load(tmp_path, class_names=names, x_train=None, y_train=None).class_names == ("zèbre", "ant")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x_test": None}, "no test images and labels, only x_train"),
        ({"x_test": None, "image": RGB, "label": [0, 1, 0, 1]}, "Pass it as --config.data.extra"),
        ({"y_test": None}, "has x_test but no y_test"),
        ({"test_images": RGB}, "both x_test and test_images"),
        ({"X_test": RGB}, "differ only in case"),
        ({"x_test": np.full(RGB.shape, 255.0)}, "float64 with values from 255"),
        ({"x_test": RGB / 255 - 0.5}, "values from -0."),
        ({"x_test": RGB * np.nan}, "values from nan"),
        ({"x_test": RGB.astype(np.uint16) * 257}, "uint16 with values"),
        ({"x_test": RGB.reshape(4, -1)}, r"shape \(4, 90\)"),
        ({"x_test": RGB[:, :3]}, "first or last"),
        ({"x_test": RGB[:3]}, "3 images for 4 labels"),
        ({"x_test": RGB.astype(object)}, "x_test holds pickled"),
        ({"y_test": np.eye(4)}, "one-hot"),
        ({"y_test": []}, r"shape \(0,\)"),
        ({"y_test": list("abab")}, "class numbers"),
        ({"y_test": [0, 1, -1, 1]}, "label -1"),
        ({"y_test": [0, 1, 0.5, 1]}, "label 0.5"),
        ({"y_test": [0, 1, 3, 1]}, "label 3, but y_train gives the classes 0 to 2"),
        ({"class_names": ["a"]}, "label 1, but class_names"),
        ({"class_names": ["a", "a"]}, "different names"),
    ],
)
def test_what_is_refused(tmp_path, changes, message):
    with pytest.raises(UserError, match=rf"my data\.npz: .*(?s:.*){message}"):
        load(tmp_path, **changes)


def test_damaged_and_oversized_files(tmp_path, monkeypatch):
    load(tmp_path)
    file = tmp_path / "my data.npz"
    good = file.read_bytes()
    for content, message in [(good[:-40], "truncated"), (good.replace(RGB[0, 0].tobytes(), bytes(18)), "is damaged")]:
        file.write_bytes(content)
        with pytest.raises(UserError, match=message):
            load_split("custom", str(file), "test")
    monkeypatch.setattr(npz, "MAX_ARRAY_BYTES", 400)
    with pytest.raises(UserError, match="x_test has 488 bytes"):
        load(tmp_path)
