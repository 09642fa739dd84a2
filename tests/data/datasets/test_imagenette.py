import io
import tarfile

import pytest

from arobust.data import load_split
from arobust.errors import UserError
from tests.data.helpers import (
    archive_bytes,
    flat,
    prepare_with_tfds,
    shades,
    visible,
    write_folder,
)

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
    assert test.warnings[-1] == "This Imagenette test split has 18 images, not the official 3,925."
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
    assert "not the official 10" in load(tmp_path).warnings[1]


def test_the_download_is_kept_and_read_in_place(mirror, tmp_path, fingerprints):
    assert assert_is_miniature("") == fingerprints
    assert (mirror.starts, visible(tmp_path / "default")) == ([0], ["imagenette2.tgz"])
    assert "came from a mirror" in load("").warnings[0]
    assert len(visible(tmp_path / "cache/arobust/data")) == 1


def test_the_stock_builders_directory_has_no_file_names(tmp_path):
    examples = [{"image": io.BytesIO(flat(n)), "label": IDS[n // 3]} for n in range(9)]
    prepare_with_tfds(tmp_path, "imagenette/160px-v2", {"validation": examples})
    data = load(tmp_path)
    assert data.labels.tolist() == [shade // 3 for shade in shades(data)] == [n // 3 for n in range(9)]
    assert "stores no file names" in data.warnings[0]
    with pytest.raises(UserError, match="has no train examples"):
        load(tmp_path, "train")


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({"readme": b""}, "lacks Imagenette's train images"),
        (FILES | {"train/cat/1.JPEG": flat(0)}, "the class cat"),
        (FILES | {f"val/{IDS[1]}/0.JPEG": b""}, r"imagenette2\.tgz/0\.JPEG"),
    ],
)
def test_a_wrong_download_is_not_kept(mirror, tmp_path, files, reason):
    mirror.body = archive_bytes(files, "imagenette2")
    with pytest.raises(UserError, match=f"Imagenette is not in .*{reason}"):
        load("")
    assert visible(tmp_path / "default") == visible(tmp_path / "cache/arobust/data") == []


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


def test_a_damaged_archive_is_named_and_leaves_nothing_in_the_cache(tmp_path):
    good, archive = archive_bytes(FILES), tmp_path / "imagenette2.tgz"
    for content in (b"", b"<html>", good[:-20], good[:-8] + bytes(8), archive_bytes(FILES, mode="w")[:1024]):
        archive.write_bytes(content)
        with pytest.raises(UserError, match=r"imagenette2\.tgz is truncated"):
            load(tmp_path)
    assert not list((tmp_path / "cache/arobust/data").glob("*.tar"))


@pytest.mark.slow
def test_the_real_sample(real_data):
    data = load(real_data)
    assert (data.class_names, data.labels.tolist()) == (IDS, [n // 20 for n in range(200)])
    assert {data.images[row].shape for row in range(200)} == {(224, 224, 3)}
