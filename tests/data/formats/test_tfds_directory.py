import json
import sys
import tarfile
from pathlib import Path

import pytest
from PIL import Image

from arobust.data import load_split
from arobust.errors import UserError
from tests.data.helpers import (
    IMAGES,
    LABELS,
    ROWS,
    assert_is_miniature,
    convert_to_tfrecord,
    prepare_with_tfds,
    shades,
)


def load_test(path):
    return load_split("cifar10", str(path), "test")


@pytest.fixture
def version(tmp_path):
    splits = {
        split: [
            {"id": f"{split}_{n:05d}", "image": Image.fromarray(image), "label": int(label)}
            for n, (image, label) in enumerate(zip(IMAGES[rows], LABELS[rows], strict=True))
        ]
        for split, rows in ROWS.items()
    }
    return prepare_with_tfds(tmp_path, "cifar10", splits)


# The first of each pair is the shades of a split's images, and the second the fingerprint that version 0.1.0 gave it.
RELEASED = {
    "cifar10": ([100, 110], "c333e17b08e063332a2182c0dadabfb3bb2b3b3a45e46f3f6497ea8941b7c473"),
    "imagenette": ([200, 201, 202, 203], "59c7ada0c645a6044dc4d9fd96bc401425e988aed14cb52a313cb63cf4a5e262"),
}


@pytest.mark.parametrize("name", RELEASED)
def test_directories_that_the_first_release_prepared_still_load(tmp_path, name):
    with tarfile.open(Path(__file__).with_name("prepared_by_0.1.0.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    (version,) = (info.parent for info in (tmp_path / name).rglob("dataset_info.json"))
    for path in (tmp_path, tmp_path / name, version.parent, version):
        data = load_split(name, str(path), "test")
        assert (shades(data), data.fingerprint()) == RELEASED[name]
        assert "came from a mirror" in data.warnings[0]
    assert "tensorflow" not in sys.modules


def test_any_level_of_a_prepared_directory_without_training_files(version):
    next(version.glob("*-train.*")).unlink()
    (version.parent / "incomplete.X_3.0.2").mkdir()
    for path in (version, version.parent, version.parent.parent):
        assert_is_miniature(load_test(path), "test")
    with pytest.raises(UserError, match=r"cifar10-train.* is missing"):
        load_split("cifar10", str(version), "train")


@pytest.mark.parametrize("old", [False, True])
def test_tfrecord(version, old):
    convert_to_tfrecord(version)
    if old:  # Early releases had one format and one naming scheme, and recorded neither.
        info = json.loads((version / "dataset_info.json").read_text())
        del info["fileFormat"]
        for split in info["splits"]:
            del split["filepathTemplate"]
        (version / "dataset_info.json").write_text(json.dumps(info))
    for split in ("train", "test"):
        assert_is_miniature(load_split("cifar10", str(version), split), split)


@pytest.mark.parametrize("tfrecord", [False, True])
@pytest.mark.parametrize("size", [0, 5, 5000])
def test_a_truncated_shard_is_named(version, tfrecord, size):
    if tfrecord:
        convert_to_tfrecord(version)
    shard = next(version.glob("*-test.*"))
    shard.write_bytes(shard.read_bytes()[:size])
    with pytest.raises(UserError, match=f"Cannot read .*{shard.name}"):
        load_test(version)


def test_wrong_or_damaged_metadata(version):
    info = version / "dataset_info.json"
    info.write_text(info.read_text().replace('"cifar10"', '"cifar100"'))
    with pytest.raises(UserError, match="holds cifar100, not cifar10"):
        load_test(version)
    info.write_text("{")
    with pytest.raises(UserError, match=r"Delete .*3\.0\.2"):
        load_test(version)


FOREIGN = {"type": "planted.Feature", "content": {}}
IN_A_STRING = {
    "pythonClassName": "tensorflow_datasets.core.features.features_dict.FeaturesDict",
    "jsonFeature": {"json": json.dumps({"image": FOREIGN})},
}


@pytest.mark.parametrize(
    ("file", "features"),
    [
        ("features.json", {"pythonClassName": "planted.Feature"}),
        ("features.json", FOREIGN),
        ("features.json", IN_A_STRING),
        ("dataset_info.json", {"python_class_name": "planted.Feature"}),
    ],
)
def test_metadata_cannot_have_a_module_imported(version, monkeypatch, file, features):
    (version / "planted.py").touch()
    monkeypatch.syspath_prepend(version)
    content = features if file == "features.json" else json.loads((version / file).read_text()) | {"features": features}
    (version / file).write_text(json.dumps(content))
    with pytest.raises(UserError, match=r"would import 'planted\.Feature'"):
        load_test(version)
    assert "planted" not in sys.modules
