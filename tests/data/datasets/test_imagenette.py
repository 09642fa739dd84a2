import io
import sys
import tarfile

import pytest

from arobust.data import load_split
from arobust.data.datasets import download, imagenette
from arobust.data.datasets.cifar import CIFAR100
from arobust.data.formats import tar_images
from arobust.errors import UserError
from tests.data.helpers import archive_bytes, convert_to_tfrecord, flat, shades, write_folder

IDS = ("n01440764", "n02102040", "n02979186", "n03000684", "n03028079")
IDS += ("n03394916", "n03417042", "n03425413", "n03445777", "n03888257")
# Shades count up in the official order, which is that of text: 10 comes before 9. One class lacks validation images.
FILES = {f"train/{name}/{name}_{n}.JPEG": flat(2 * i + (n == 9)) for i, name in enumerate(IDS) for n in (9, 10)}
FILES |= {f"val/{name}/{n}.JPEG": flat(100 + 2 * i + n) for i, name in enumerate(IDS[1:]) for n in (0, 1)}
FILES |= {"noisy_imagenette.csv": b"path", "train/.DS_Store": b"junk", f"val/{IDS[1]}/._0.JPEG": b"junk"}


def load(path, split="test"):
    return load_split("imagenette", str(path), split)


def assert_is_miniature(path):
    train, test = load(path, "train"), load(path)
    assert train.class_names == test.class_names == IDS
    assert (shades(train), train.labels.tolist()) == (list(range(20)), [n // 2 for n in range(20)])
    assert (shades(test), test.labels.tolist()) == (list(range(100, 118)), [n // 2 for n in range(2, 20)])
    assert test.notes[-1] == "This Imagenette test split has 18 images, not the official 3,925."
    return train.fingerprint(), test.fingerprint()


@pytest.fixture
def fingerprints(tmp_path_factory):
    return assert_is_miniature(write_folder(tmp_path_factory.mktemp("files"), FILES))


@pytest.fixture
def mirror(mirror):
    mirror.archive, mirror.body = "imagenette2.tgz", archive_bytes(FILES, "imagenette2")
    return mirror


@pytest.mark.parametrize("name", ["imagenette2", "imagenette2-320", "imagenette2-160"])
@pytest.mark.parametrize("packed", [False, True])
def test_local_routes_agree(tmp_path, fingerprints, name, packed):
    root = tmp_path / "data"
    if packed:
        write_folder(root, {f"{name}.tgz": archive_bytes(FILES, name)})
    else:
        write_folder(root / name, FILES)
    (own,) = root.iterdir()
    assert assert_is_miniature(own) == assert_is_miniature(root) == fingerprints
    assert list(root.iterdir()) == [own]


def test_validation_images_alone_keep_the_official_indices(tmp_path):
    write_folder(tmp_path / "imagenette2", {name: file for name, file in FILES.items() if name.startswith("val")})
    assert (load(tmp_path).class_names, load(tmp_path).labels[0]) == (IDS, 1)
    with pytest.raises(UserError, match="lacks Imagenette's train images"):
        load(tmp_path, "train")
    with pytest.raises(UserError, match="is one split"):
        load(tmp_path / "imagenette2/val")


def test_other_classes_are_noted(tmp_path):
    write_folder(tmp_path, {f"train/{IDS[3]}/1.JPEG": flat(0), f"val/{IDS[3]}/1.JPEG": flat(0)})
    assert load(tmp_path).labels.tolist() == [0]
    assert "not the official 10" in load(tmp_path).notes[1]


def test_download_once_without_tensorflow(mirror, tmp_path, fingerprints, monkeypatch):
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core import shuffle

    monkeypatch.setattr(shuffle, "MAX_MEM_BUFFER_SIZE", 100)  # The real data set is over TFDS's limit too.
    version = tmp_path / "imagenette/full-size-v2/1.0.0"
    for path in (tmp_path, version, version.parent, version.parent.parent):
        assert assert_is_miniature(path) == fingerprints
    assert (mirror.requests, list(tmp_path.iterdir())) == (["/imagenette2.tgz"], [tmp_path / "imagenette"])
    assert "tensorflow" not in sys.modules
    source = tfds.data_source("imagenette", split="validation", data_dir=tmp_path, download=False)
    assert sorted((each["image"][0, 0, 0], each["label"]) for each in source) == [
        (98 + n, n // 2) for n in range(2, 20)
    ]
    convert_to_tfrecord(version)
    assert assert_is_miniature(tmp_path) == fingerprints


def test_the_stock_builders_directory_has_no_file_names(tmp_path, monkeypatch):
    import tensorflow_datasets as tfds

    examples = [(f"{n}.JPEG", {"image": io.BytesIO(flat(n)), "label": IDS[n // 3]}) for n in range(9)]
    builder = tfds.builder("imagenette/160px-v2", data_dir=tmp_path, file_format="array_record")
    monkeypatch.setattr(type(builder), "_split_generators", lambda self, dl_manager: {"validation": iter(examples)})
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    data = load(tmp_path)
    assert data.labels.tolist() == [shade // 3 for shade in shades(data)] == [n // 3 for n in range(9)]
    assert "stores no file names" in data.notes[0]
    with pytest.raises(UserError, match="has no train examples"):
        load(tmp_path, "train")


@pytest.mark.parametrize(
    ("fault", "files", "reason"),
    [
        ("silent", FILES, "no answer"),
        (None, {"readme": b""}, "lacks Imagenette's train images"),
        (None, FILES | {"val/cat/1.JPEG": flat(0)}, "the class cat"),
        (None, FILES | {f"val/{IDS[1]}/0.JPEG": b""}, r"imagenette2\.tgz/0\.JPEG"),
    ],
)
def test_a_failed_download_leaves_nothing(mirror, tmp_path, monkeypatch, fault, files, reason):
    mirror.fault, mirror.body = fault, archive_bytes(files, "imagenette2")
    monkeypatch.setattr(download, "TIMEOUT_SECONDS", 0.3 if fault else 8)
    with pytest.raises(UserError, match=f"Imagenette is not in .*{reason}"):
        load(tmp_path)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(("name", "file"), [("imagenette", imagenette.DOWNLOAD), ("cifar100", CIFAR100.download)])
def test_checksums_are_those_that_tfds_records(name, file):
    import tensorflow_datasets as tfds

    recorded = tfds.builder_cls(name).url_infos[f"{file.base_url}/{file.name}"]
    assert (recorded.size, recorded.checksum) == (file.size, file.sha256)


def test_members_cannot_direct_a_write_or_a_read(tmp_path):
    outside = write_folder(tmp_path / "outside", {"private.JPEG": flat(255)})
    escapes = {"../../escaped.JPEG": flat(0), f"{outside}/escaped.JPEG": flat(0)}
    archive = write_folder(tmp_path / "a/b", {"x.tar": archive_bytes(FILES | escapes, "", "w")}) / "x.tar"
    with tarfile.open(archive, "a") as tar:
        link = tarfile.TarInfo(f"val/{IDS[1]}/link.JPEG")
        link.type, link.linkname = tarfile.SYMTYPE, str(outside / "private.JPEG")
        tar.addfile(link)
    assert_is_miniature(archive)
    assert not list(tmp_path.rglob("escaped*"))


def test_damaged_and_oversized_archives(tmp_path, monkeypatch):
    good, archive = archive_bytes(FILES), tmp_path / "imagenette2.tgz"
    for content in (b"", b"<html>", good[:-20], archive_bytes(FILES, mode="w")[:1024]):
        archive.write_bytes(content)
        with pytest.raises(UserError, match=r"imagenette2\.tgz is truncated"):
            load(tmp_path)
    archive.write_bytes(good)
    monkeypatch.setattr(tar_images, "MAX_INFLATED_BYTES", 1000)
    with pytest.raises(UserError, match="holds more than 1,000 bytes"):
        load(tmp_path)
    assert not any((tmp_path / "cache/arobust/data").iterdir())


@pytest.mark.slow
def test_the_real_sample(real_data):
    data = load(real_data)
    assert (data.class_names, data.labels.tolist()) == (IDS, [n // 20 for n in range(200)])
    assert {data.images[row].shape for row in range(200)} == {(224, 224, 3)}
