import dataclasses
import pickle

import numpy as np
import pytest

from arobust.data import Split, load_split
from arobust.data.datasets.cifar_editions import CIFAR100, difference_notes
from tests.data.helpers import IMAGES, archive_bytes, write_folder

# Image, coarse label and fine label: an apple, a worm, a beaver and a tank.
EXAMPLES = {"train": [(0, 4, 0), (1, 13, 99)], "test": [(2, 0, 4), (3, 19, 85)]}


def planes(row):
    return IMAGES[row].transpose(2, 0, 1).ravel()


def binary_files():
    return {
        f"{split}.bin": b"".join(bytes(labels) + planes(row).tobytes() for row, *labels in examples)
        for split, examples in EXAMPLES.items()
    }


def python_files():
    files = {}
    for split, examples in EXAMPLES.items():
        rows, coarse, fine = map(list, zip(*examples, strict=True))
        batch = {b"data": np.stack([planes(row) for row in rows]), b"coarse_labels": coarse, b"fine_labels": fine}
        files[split] = pickle.dumps(batch, 2)
    return files


def assert_loads(path):
    for split, names in [("train", ["apple", "worm"]), ("test", ["beaver", "tank"])]:
        data = load_split("cifar100", str(path), split)
        np.testing.assert_array_equal(data.images, IMAGES[[row for row, *_ in EXAMPLES[split]]])
        assert [data.class_names[label] for label in data.labels] == names
        assert "has 2 images, not the official" in data.warnings[-1]


@pytest.mark.parametrize(("edition", "name"), [(binary_files, "cifar-100-binary"), (python_files, "cifar-100-python")])
@pytest.mark.parametrize("packed", [False, True])
def test_local_routes(tmp_path, edition, name, packed):
    if packed:
        write_folder(tmp_path, {f"{name}.tar.gz": archive_bytes(edition(), name)})
    else:
        write_folder(tmp_path / name, edition())
    for path in (tmp_path, *tmp_path.iterdir()):
        assert_loads(path)


def test_download(mirror, tmp_path):
    mirror.archive, mirror.body = "cifar-100-binary.tar.gz", archive_bytes(binary_files(), "cifar-100-binary")
    assert_loads(tmp_path)
    assert mirror.starts == [0]


def test_a_full_split_with_unequal_classes_is_noted():
    cifar, labels = dataclasses.replace(CIFAR100, examples={"test": 100}), np.arange(100, dtype=np.int32)
    assert difference_notes(cifar, Split([], labels, cifar.class_names), "test") == []
    assert "differs" in difference_notes(cifar, Split([], labels // 2, cifar.class_names), "test")[0].text


@pytest.mark.slow
def test_names_are_the_publishers(real_data):
    folder = real_data / "cifar-100-binary"
    data = load_split("cifar100", str(real_data), "test")
    assert list(data.class_names) == (folder / "fine_label_names.txt").read_text().split()
