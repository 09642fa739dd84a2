import io
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from arobust.data import load_split
from arobust.data.formats import index_cache, tar_images
from arobust.errors import UserError
from tests.data.helpers import archive_bytes, convert_to_tfrecord, flat, prepare_with_tfds, shades, write_folder

# The true classes of the first three validation images, and their indices among the thousand.
SNAKE, ALP, SHEEPDOG = TRUE = ("n01751748", "n09193705", "n02105855")
INDICES = {SNAKE: 65, SHEEPDOG: 230, ALP: 970}
BY_CLASS = {name: {f"{name}_{n}.JPEG": flat(10 * i + n) for n in (1, 2)} for i, name in enumerate(INDICES)}
TRAIN = {f"train/{name}/{file}": content for name, files in BY_CLASS.items() for file, content in files.items()}
FLAT = {f"ILSVRC2012_val_{n:08d}.JPEG": flat(n) for n in (1, 2, 3)}
CLASS_TARS = {f"{name}.tar": archive_bytes(files, "", "w") for name, files in BY_CLASS.items()}
TRAIN_TAR, VAL_TAR = "ILSVRC2012_img_train.tar", "ILSVRC2012_img_val.tar"


def under(folder, files):
    return {f"{folder}/{name}": content for name, content in files.items()}


def solution(classes):
    rows = [f"ILSVRC2012_val_{n:08d},{name} 1 2 3 4 {name} 5 6 7 8 " for n, name in enumerate(classes, 1)]
    return "\n".join(["ImageId,PredictionString", *reversed(rows)]) + "\n"


def devkit(classes):
    import scipy.io

    order, meta = [ALP, SNAKE, SHEEPDOG], io.BytesIO()
    synsets = np.array(list(enumerate(order, 1)), [("ILSVRC2012_ID", object), ("WNID", object)])
    scipy.io.savemat(meta, {"synsets": synsets[:, None]})
    truth = "".join(f"{order.index(name) + 1}\n" for name in classes).encode()
    return {"data/meta.mat": meta.getvalue(), "data/ILSVRC2012_validation_ground_truth.txt": truth}


def load(path, split="test"):
    return load_split("imagenet", str(path), split)


SORTED = TRAIN | {f"val/{name}/{file}": FLAT[file] for name, file in zip(TRUE, FLAT, strict=True)}
LAYOUTS = {
    "class folders": SORTED,
    "own folder": under("ImageNet", SORTED),
    "flat": TRAIN | under("val", FLAT),
    "kaggle": under("ILSVRC/Data/CLS-LOC", TRAIN | under("val", FLAT) | {"test/ILSVRC2012_test_1.JPEG": flat(0)})
    | {"LOC_val_solution.csv": solution(TRUE).encode()},
    "archives": {TRAIN_TAR: archive_bytes(CLASS_TARS, "", "w"), VAL_TAR: archive_bytes(FLAT, "", "w")},
    "unpacked once": under("ILSVRC2012_img_train", CLASS_TARS) | under("ILSVRC2012_img_val", FLAT),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_splits(tmp_path, layout):
    root, reference = write_folder(tmp_path / "a", LAYOUTS[layout]), write_folder(tmp_path / "b", SORTED)
    train, test = load(root, "train"), load(root)
    assert train.class_names == test.class_names == tuple(INDICES)
    assert (shades(train), train.labels.tolist()) == ([1, 2, 11, 12, 21, 22], [0, 0, 1, 1, 2, 2])
    assert (shades(test), test.labels.tolist()) == ([1, 3, 2], [0, 1, 2])
    assert train.warnings[0] == "This ImageNet train split has 6 images, not the official 1,281,167."
    assert [train.fingerprint(), test.fingerprint()] == [load(reference, s).fingerprint() for s in ("train", "test")]


def test_the_validation_archive_needs_no_whole_training_archive(tmp_path):
    write_folder(tmp_path, LAYOUTS["archives"])
    assert len(load(tmp_path / VAL_TAR, "train")) == 6
    (tmp_path / TRAIN_TAR).write_bytes(LAYOUTS["archives"][TRAIN_TAR][:12_000])
    with pytest.raises(UserError, match=f"{TRAIN_TAR} is truncated"):
        load(tmp_path, "train")
    for _ in ("damaged", "absent"):
        data = load(tmp_path / VAL_TAR)
        assert (data.labels.tolist(), len(data.class_names)) == (list(INDICES.values()), 1000)
        (tmp_path / TRAIN_TAR).unlink(missing_ok=True)


OTHER = (ALP, SHEEPDOG, SNAKE)
TABLES = {
    "kaggle": lambda: {"LOC_val_solution.csv": solution(OTHER).encode()},
    "spreadsheet": lambda: {"LOC_val_solution.csv": solution(OTHER).replace("\n", "\r\n,\r\n").encode("utf-16")},
    "devkit": lambda: under("ILSVRC2012_devkit_t12", devkit(OTHER)),
    "packed devkit": lambda: {"ILSVRC2012_devkit_t12.tar.gz": archive_bytes(devkit(OTHER), "ILSVRC2012_devkit_t12")},
}


@pytest.mark.parametrize("table", TABLES)
def test_the_users_own_labels_come_first(tmp_path, table):
    data = load(write_folder(tmp_path, under("val", FLAT) | TABLES[table]()))
    assert (shades(data), data.labels.tolist()) == ([3, 2, 1], [65, 230, 970])


@pytest.mark.parametrize(
    ("files", "split", "message"),
    [
        ({}, "train", "cannot be downloaded"),
        ({"val/cat.jpg": flat(0)}, "test", r"cat\.jpg is not in a class folder"),
        ({"LOC_val_solution.csv": solution(TRUE[:2]).encode()}, "test", r"00003\.JPEG .* no label in .*\.csv"),
        ({"LOC_val_solution.csv": solution(["65"]).encode()}, "test", "Line 2 of .* exactly one class"),
        ({"LOC_val_solution.csv": solution(TRUE).replace(",", ";").encode()}, "test", "with a comma"),
        ({"ILSVRC2012_devkit_t12/data/meta.mat": b""}, "test", "lacks ILSVRC2012_validation_ground_truth"),
        (under("train", FLAT), "train", "not sorted by class"),
        ({f"train/{ALP}.tar": b"", f"train/{SNAKE}/1.JPEG": flat(0)}, "train", "Finish unpacking"),
    ],
)
def test_mistakes(tmp_path, files, split, message):
    with pytest.raises(UserError, match=message):
        load(write_folder(tmp_path, under("val", FLAT) | files), split)


def test_a_large_archive_is_indexed_once_until_it_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(index_cache, "MIN_SOURCE_BYTES", 0)
    root = write_folder(tmp_path / "data", LAYOUTS["archives"])
    first = load(root, "train").fingerprint()
    with monkeypatch.context() as patch:
        patch.delattr(tar_images, "_scan")
        assert load(root, "train").fingerprint() == first
    next((tmp_path / "cache").rglob("*.npy")).write_bytes(b"damaged")
    assert load(root, "train").fingerprint() == first
    (root / TRAIN_TAR).write_bytes(archive_bytes({f"{ALP}.tar": CLASS_TARS[f"{ALP}.tar"]}, "", "w"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(root / VAL_TAR))  # A file, so that nothing can be written under it.
    assert shades(load(root, "train")) == [21, 22]
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    assert shades(load(root, "train")) == [21, 22]


def test_two_readers_of_a_large_archive_index_it_once(tmp_path, monkeypatch):
    monkeypatch.setattr(index_cache, "MIN_SOURCE_BYTES", 0)
    archive, scans = write_folder(tmp_path, LAYOUTS["archives"]) / VAL_TAR, []

    def scan():
        scans.append(time.sleep(0.2))
        return np.arange(3)

    with ThreadPoolExecutor(2) as pool:
        indices = list(pool.map(lambda _: index_cache.index([archive], scan).tolist(), range(2)))
    assert (indices, len(scans)) == ([[0, 1, 2]] * 2, 1)


def test_a_tfds_directory(tmp_path):
    examples = [
        {"image": io.BytesIO(FLAT[file]), "label": name, "file_name": file}
        for name, file in zip(TRUE, FLAT, strict=True)
    ]
    root = tmp_path / "tfds"
    version = prepare_with_tfds(root, "imagenet2012", {"validation": examples}, num_shards=2)
    expected = load(write_folder(tmp_path / "files", under("val", FLAT))).fingerprint()
    for _ in ("array_record", "tfrecord"):
        data = load(root)
        assert (shades(data), data.labels.tolist(), data.fingerprint()) == ([1, 3, 2], [65, 230, 970], expected)
        convert_to_tfrecord(version)
    shard = max(version.glob("*.tfrecord-*"))
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(UserError, match=f"{shard.name}: it is truncated"):
        load(root)


@pytest.mark.parametrize(
    ("folders", "cure"),
    [
        (["ILSVRC2012_img_val"], "Move what is in ILSVRC2012_img_val/ up"),
        (["goldfish", "tench"], "data.name=custom"),
        (["0", "2"], "without gaps"),
    ],
)
def test_folders_that_are_not_its_classes_are_refused_or_else_noted(tmp_path, folders, cure):
    for folder in folders:
        write_folder(tmp_path / "val" / folder, FLAT)
    with pytest.raises(UserError, match=cure):
        load(tmp_path)
    assert load_split("imagenet", str(tmp_path), "test", strict=False).class_names == tuple(folders)


def test_an_empty_folder_is_only_noted_where_it_shifts_no_label(tmp_path):
    (write_folder(tmp_path, {f"val/{ALP}/1.JPEG": flat(9)}) / "val" / SNAKE).mkdir()
    data = load(tmp_path)
    assert (data.labels.tolist(), "hold no images" in data.warnings[0]) == ([970], True)
