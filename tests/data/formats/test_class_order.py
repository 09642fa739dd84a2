import re

import numpy as np
import pytest

from arobust import load_data
from arobust.data import load_split
from arobust.data.formats import class_order
from arobust.errors import UserError
from tests.data.helpers import IMAGES, archive_bytes, pgm, shades, write_folder

NUMERIC = tuple(map(str, range(12)))
AS_TEXT = ("0", "1", "10", "11", "2", "3", "4", "5", "6", "7", "8", "9")
FIRST_SHADE = {"train": 100, "test": 200}
FILES = {
    f"{folder}/{n}/{k}.pgm": pgm(FIRST_SHADE[split] + 2 * n + k)
    for split, folder in (("train", "train"), ("test", "val"))
    for n in range(12)
    for k in (0, 1)
}
# The fingerprints that version 0.1.0 gave to each split of FILES, and to its first five examples.
RELEASED = {
    "train": (
        "0d62639213eda18b151383872b7d5f2584fa7971ceb34061674cc5f6a74edd82",
        "b15584177518df7cc673207117439d7d89e13c6b9c8e990822af410bc1055e49",
    ),
    "test": (
        "49c5ab872e6478dad422dc3957a94ee2c5452e3b47cf8ef5bca056be390c5582",
        "5a75611e90a5c7c0eb8e2e938ec7305e2c44b8631932deb097693ffd752907a1",
    ),
}


@pytest.mark.parametrize("split", ["train", "test"])
@pytest.mark.parametrize("name", ["custom", "imagenet", "imagenette"])
def test_a_numbered_folder_has_its_number_as_label_unless_a_run_stored_another_order(tmp_path, name, split):
    root = str(write_folder(tmp_path, FILES))
    data = load_split(name, root, split)
    assert data.class_names == NUMERIC
    assert data.labels.tolist() == [(shade - FIRST_SHADE[split]) // 2 for shade in shades(data)]
    assert not any("order" in note for note in data.warnings)
    assert load_split(name, root, split, class_names=list(NUMERIC)).warnings == data.warnings

    stored = load_split(name, root, split, class_names=list(AS_TEXT))
    assert (stored.class_names, stored.labels.dtype) == (AS_TEXT, np.int32)
    assert shades(stored) == [FIRST_SHADE[split] + 2 * int(n) + k for n in AS_TEXT for k in (0, 1)]
    assert (stored.fingerprint(), stored.first(5).fingerprint()) == RELEASED[split]
    assert "not their numeric order: the label 2 is the class '10'" in stored.warnings[-1]


def test_other_class_names_are_left_for_the_caller_to_refuse(tmp_path):
    assert (
        load_split("custom", str(write_folder(tmp_path, FILES)), "test", class_names=["1", "0"]).class_names == NUMERIC
    )


def test_named_classes_keep_the_released_order_and_fingerprint(tmp_path):
    names = ["b2", "B10", "a", "b10"]
    files = {f"train/{name}/{k}.pgm": pgm(100 + 2 * i + k) for i, name in enumerate(names) for k in (10, 9)}
    data = load_split("custom", str(write_folder(tmp_path, files)), "train")
    assert data.class_names == ("B10", "a", "b10", "b2")
    assert data.fingerprint() == "5bcfb58bfee913370c736ca1f191a9c2e4ef141ab38e89bf0167a68ae95f9622"


def test_all_of_imagenet_numbered(tmp_path):
    write_folder(tmp_path, {f"val/{n}/1.pgm": pgm(n % 251) for n in range(1000)})
    data = load_split("imagenet", str(tmp_path), "test")
    assert [data.images[row][0, 0, 0] for row in (2, 10, 999)] == [2, 10, 999 % 251]
    assert data.labels.tolist() == list(range(1000))
    assert "classes are numbered" in data.warnings[-1]


def test_numbered_archives_of_classes(tmp_path):
    inner = {f"{n}.tar": archive_bytes({"1.pgm": pgm(n)}, "", "w") for n in range(12)}
    write_folder(tmp_path, {"ILSVRC2012_img_train.tar": archive_bytes(inner, "", "w"), "val/10/1.pgm": pgm(10)})
    for split in ("train", "test"):
        data = load_split("imagenet", str(tmp_path), split)
        assert data.labels.tolist() == shades(data)
        data = load_split("imagenet", str(tmp_path), split, class_order="alphabetical")
        assert [int(AS_TEXT[label]) for label in data.labels] == shades(data)


def test_arrays_are_relabelled_but_keep_their_order(tmp_path):
    np.savez(tmp_path / "a.npz", x_test=IMAGES[:3], y_test=[0, 1, 2], class_names=["a", "b", "c"])
    data = load_split("custom", str(tmp_path), "test", class_names=["c", "a", "b"])
    np.testing.assert_array_equal(data.images, IMAGES[:3])
    assert data.labels.tolist() == [1, 2, 0]


@pytest.mark.parametrize(
    ("expected", "note"),
    [
        (("00", "01", "02"), None),
        (("n01440764", "n02102040"), None),
        (("A300", "DC-10", "DC-3"), None),
        (("1", "2", "10"), "the folder '1' has the label 0"),
        (("0", "1", "3"), "the folder '3' has the label 2"),
        (("class_2", "class_10"), "ImageFolder sorts them as text"),
        (("2_shark", "10_finch"), "ImageFolder sorts them as text"),
        (("1", "10", "2", "other"), "'other' is not numbered like the others, so .* '10' comes before '2'"),
    ],
)
def test_the_order_of_names_and_its_note(expected, note):
    assert class_order.in_order(reversed(expected)) == expected
    assert re.search(note or "^$", class_order.warning(expected))


def test_a_stored_order_replaces_the_note_on_the_usual_one(tmp_path):
    write_folder(tmp_path, {f"train/{n}/1.pgm": pgm(100) for n in (1, 2, 10)})
    (usual,) = load_split("custom", str(tmp_path), "train").warnings
    (stored,) = load_split("custom", str(tmp_path), "train", class_names=["1", "10", "2"]).warnings
    assert "not numbered 0 to 2" in usual and "keep the order" in stored


@pytest.mark.parametrize("name", ["custom", "imagenet", "imagenette"])
def test_a_chosen_order_holds_and_must_agree_with_a_stored_one(tmp_path, name):
    root = str(write_folder(tmp_path, FILES))
    for order, names, other in [("numeric", NUMERIC, AS_TEXT), ("alphabetical", AS_TEXT, NUMERIC)]:
        for stored in (None, names):
            data = load_split(name, root, "test", class_order=order, class_names=stored)
            assert (data.class_names, data.first(5).order_is_ambiguous) == (names, True)
            assert not any(note.kind == "class_order" for note in data.notes)
        with pytest.raises(UserError, match=rf"data\.class_order is '{order}'"):
            load_split(name, root, "test", class_order=order, class_names=other)
    assert data.fingerprint() == RELEASED["test"][0]


def test_the_order_is_ambiguous_only_for_folders_that_sort_in_two_ways(tmp_path):
    write_folder(tmp_path / "few", {f"val/{n}/1.pgm": pgm(100) for n in range(10)})
    np.savez(tmp_path / "a.npz", x_test=IMAGES[:12], y_test=range(12))
    for place, count in [("few", 10), ("a.npz", 12)]:
        data = load_split("custom", str(tmp_path / place), "test", class_order="alphabetical")
        assert (data.class_names, data.order_is_ambiguous) == (NUMERIC[:count], False)
    with pytest.raises(UserError, match="Did you mean 'alphabetical'"):
        load_split("digits", "", "test", class_order="alphabetic")


def test_only_a_run_that_has_begun_keeps_the_note_on_torchvision(tmp_path):
    write_folder(tmp_path, {f"val/class_{n}/1.pgm": pgm(100) for n in (2, 10)})
    assert load_split("custom", str(tmp_path), "test").warnings == ()
    assert "ImageFolder" in load_split("custom", str(tmp_path), "test", strict=False).warnings[0]


def test_load_data_asks_for_the_order_and_can_give_torchvisions(tmp_path, caplog):
    theirs = pytest.importorskip("torchvision.datasets").ImageFolder(write_folder(tmp_path, FILES) / "val")
    images, labels = load_data("custom", directory=tmp_path, class_order="alphabetical")
    assert (labels.tolist(), caplog.text) == (theirs.targets, "")
    np.testing.assert_array_equal(images, np.stack([image for image, _ in theirs]) / np.float32(255))
    load_data("custom", directory=tmp_path)
    assert 'class_order="alphabetical"' in caplog.text
