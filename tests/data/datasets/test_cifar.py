import dataclasses
import pickle
import re

import numpy as np
import pytest

from arobust.data import load_split
from arobust.data.datasets.cifar_editions import CIFAR10, difference_notes
from arobust.data.formats import folder_or_archive
from arobust.errors import UserError
from tests.data.helpers import (
    ARCHIVE,
    archive_bytes,
    assert_is_miniature,
    batches,
    binary_files,
    python_files,
    write_folder,
)

EDITIONS = [
    (binary_files, "cifar-10-batches-bin", ARCHIVE),
    (python_files, "cifar-10-batches-py", "cifar-10-python.tar.gz"),
]
BLANK = np.zeros((2, 3072), np.uint8)


def load_test(path):
    return load_split("cifar10", str(path), "test")


@pytest.mark.parametrize(("edition", "folder", "archive"), EDITIONS)
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("split", ["train", "test"])
def test_every_local_route_gives_the_same_split(tmp_path, edition, folder, archive, packed, split):
    if packed:
        write_folder(tmp_path, {archive: archive_bytes(edition(), folder)})
    else:
        write_folder(tmp_path / folder, edition())
    (own,) = tmp_path.iterdir()
    for path in (own, tmp_path):
        assert_is_miniature(load_split("cifar10", str(path), split), split)
    assert list(tmp_path.iterdir()) == [own]


@pytest.mark.parametrize("directory", ["~/my data", "my data", ""])
def test_home_relative_and_default_paths(tmp_path, monkeypatch, directory):
    monkeypatch.setenv("TFDS_DATA_DIR", str(write_folder(tmp_path / "my data", binary_files())))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert_is_miniature(load_test(directory), "test")


def test_a_directory_that_does_not_exist_is_a_typo(tmp_path):
    with pytest.raises(UserError, match="dtaa does not exist"):
        load_test(tmp_path / "dtaa")
    assert not any(tmp_path.iterdir())


def test_only_the_training_split_needs_the_training_files(tmp_path):
    write_folder(tmp_path, {"test_batch.bin": binary_files()["test_batch.bin"]})
    assert_is_miniature(load_test(tmp_path), "test")
    with pytest.raises(UserError, match=r"lacks data_batch_1\.bin"):
        load_split("cifar10", str(tmp_path), "train")


def test_a_half_extracted_folder_does_not_hide_its_archive(tmp_path):
    write_folder(tmp_path / "cifar-10-batches-bin", {"data_batch_1.bin": b""})
    write_folder(tmp_path, {ARCHIVE: archive_bytes(binary_files())})
    assert_is_miniature(load_test(tmp_path), "test")


def test_unofficial_data_is_noted(tmp_path):
    data = load_test(write_folder(tmp_path, binary_files()))
    assert data.warnings == ("This CIFAR-10 test split has 12 images, not the official 10,000.",)
    same_size = dataclasses.replace(CIFAR10, examples={"test": 12})
    assert "differs from the official" in difference_notes(same_size, data, "test")[0].text


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
@pytest.mark.parametrize("store", [list, np.array, lambda labels: list(np.array(labels, ">i4"))])
@pytest.mark.parametrize("order", "CF")
def test_pickles_saved_again_by_python_3(tmp_path, protocol, store, order):
    *_, (name, rows, labels) = batches()
    batch = {b"data": np.asarray(rows, order=order), "labels": store(labels), "filenames": [b"", b"a.png"]}
    assert_is_miniature(load_test(write_folder(tmp_path, {name: pickle.dumps(batch, protocol)})), "test")


def test_the_python_2_fixture_is_a_real_numpy_pickle():
    *_, (name, rows, _) = batches()
    np.testing.assert_array_equal(pickle.loads(python_files()[name], encoding="bytes")[b"data"], rows)


def test_a_pickle_cannot_run_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    write_folder(tmp_path, {"test_batch": pickle.dumps({"data": Payload()})})
    with pytest.raises(UserError, match=r"test_batch .* asks to run _?io\.open"):
        load_test(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("test_batch.bin", b"", "empty"),
        ("test_batch.bin", bytes(3073 + 5), "truncated"),
        ("test_batch.bin", b"\x0a" + bytes(3072), "label 10"),
        ("test_batch", b"", "empty"),
        ("test_batch", python_files()["test_batch"][:5000], "truncated"),
        ("test_batch", b"<html>", "invalid load key"),
        ("test_batch", pickle.dumps([1]), "dict"),
        ("test_batch", pickle.dumps({"data": BLANK[:0], "labels": []}), "empty"),
        ("test_batch", pickle.dumps({"data": BLANK, "labels": [0, -1]}), "label -1"),
        ("test_batch", pickle.dumps({"data": BLANK, "labels": [0, 2**70]}), "outside 0 to 9"),
        ("test_batch", pickle.dumps({"data": BLANK, "labels": [0]}), "one integer for each"),
        ("test_batch", pickle.dumps({"data": BLANK, "labels": [0.5, 1]}), "one integer for each"),
        ("test_batch", pickle.dumps({"data": BLANK[:, :9], "labels": [0, 1]}), "rows of 3,072"),
        ("test_batch", pickle.dumps({"data": BLANK.astype(object), "labels": [0, 1]}), "not of integers"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_a_bad_file_is_named(tmp_path, name, content, reason):
    with pytest.raises(UserError, match=f"{re.escape(str(tmp_path / name))} .*{reason}"):
        load_test(write_folder(tmp_path, {name: content}))


@pytest.mark.parametrize(
    "damage",
    [
        lambda good: b"",
        lambda good: good[:-50_000],
        lambda good: good[:9000] + bytes([good[9000] ^ 1]) + good[9001:],
    ],
    ids=["empty", "truncated", "one bit"],
)
def test_a_bad_archive_is_named(tmp_path, damage):
    write_folder(tmp_path, {ARCHIVE: damage(archive_bytes(binary_files()))})
    with pytest.raises(UserError, match=f"{ARCHIVE} is truncated, damaged"):
        load_test(tmp_path)


def test_an_oversized_member_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(folder_or_archive, "MAX_FILE_BYTES", 10_000)
    write_folder(tmp_path, {ARCHIVE: archive_bytes(binary_files())})
    with pytest.raises(UserError, match=r"test_batch\.bin has 36,876 bytes"):
        load_test(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("split", "labels", "pixel"),
    [("train", [6, 9, 9, 4, 1], [59, 62, 63]), ("test", [3, 8, 8, 0, 6], [158, 112, 49])],
)
def test_real_cifar10(real_data, split, labels, pixel):
    data = load_split("cifar10", str(real_data), split)
    assert data.warnings == ()
    assert data.labels[:5].tolist() == labels
    assert data.images[0][0, 0].tolist() == pixel
