import importlib.util
import io
import shutil
import sys

import numpy as np
import pytest
from PIL import Image

from arobust.data import check_name, load_split
from arobust.data.formats import tfds_images
from arobust.errors import UserError
from tests.data.helpers import IMAGES, archive_bytes, convert_to_tfrecord, flat, prepare_with_tfds, shades, write_folder


def examples(count, first_shade, shape=(32, 32, 3)):
    """Each image is of one shade, which is `first_shade` plus its label."""
    pictures = (Image.fromarray(np.full(shape, first_shade + n, np.uint8)) for n in range(count))
    return [{"image": picture, "label": n} for n, picture in enumerate(pictures)]


def load(name, path, split="test"):
    return load_split(f"tfds:{name}", str(path), split)


def assert_holds(data, count, first_shade):
    assert sorted(shades(data)) == list(range(first_shade, first_shade + count))
    assert (data.labels.tolist(), data.labels.dtype) == ([shade - first_shade for shade in shades(data)], np.int32)


@pytest.fixture
def without_tensorflow(monkeypatch):
    set_tensorflow(monkeypatch, installed=False)


def set_tensorflow(monkeypatch, *, installed):
    real = importlib.util.find_spec
    found = real("json") if installed else None
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *a: found if name == "tensorflow" else real(name, *a))


def test_gray_images_in_either_format_and_in_tfds_order(tmp_path, monkeypatch):
    import tensorflow_datasets as tfds

    splits = {"train": examples(10, 100, (28, 28)), "test": examples(7, 200, (28, 28))}
    version = prepare_with_tfds(tmp_path, "mnist", splits, num_shards=2)
    theirs = list(tfds.data_source("mnist", split="test", data_dir=tmp_path, download=False))
    for path in (tmp_path, version.parent, version):
        data = load("mnist", path)
        np.testing.assert_array_equal(data.images, [each["image"].repeat(3, axis=-1) for each in theirs], strict=True)
        assert data.labels.tolist() == [each["label"] for each in theirs]
        assert (data.class_names, data.warnings) == (tuple("0123456789"), ())
    convert_to_tfrecord(version)
    assert load("mnist", tmp_path).fingerprint() == data.fingerprint()
    assert_holds(load("mnist", tmp_path, "train"), 10, 100)
    monkeypatch.setattr(tfds_images, "MAX_DECODED_BYTES", 0)
    streamed = load("mnist", tmp_path)
    assert not isinstance(streamed.images, np.ndarray)
    assert (shades(streamed), streamed.labels.tolist()) == (shades(data), data.labels.tolist())


def test_labels_keep_tfds_numbering_and_images_may_vary_in_size(tmp_path):
    files = [{"image": Image.fromarray(IMAGES[n, : 9 + n]), "label": n, "image/filename": f"{n}"} for n in (1, 0)]
    prepare_with_tfds(
        tmp_path, "tf_flowers", {"train": [{key: each[key] for key in ("image", "label")} for each in files]}
    )
    data = load("tf_flowers", tmp_path, "train")
    assert data.class_names == ("dandelion", "daisy", "tulips", "sunflowers", "roses")
    for row, label in enumerate(data.labels):
        np.testing.assert_array_equal(data.images[row], IMAGES[label, : 9 + label])
    with pytest.raises(UserError, match=r"no labelled split called test or validation. Its splits are: train"):
        load("tf_flowers", tmp_path)


def test_of_two_labels_the_supervised_one_is_used(tmp_path):
    prepare_with_tfds(tmp_path, "cifar100", {"test": [e | {"id": "", "coarse_label": 19} for e in examples(3, 50)]})
    assert_holds(load("cifar100", tmp_path), 3, 50)


def test_an_unlabelled_test_split_gives_way_to_validation(tmp_path):
    splits = {
        split: [{"image": io.BytesIO(flat(80 + n)), "label": label, "file_name": ""} for n, label in enumerate(labels)]
        for split, labels in {"test": [-1], "validation": [0, 1]}.items()
    }
    prepare_with_tfds(tmp_path, "imagenet2012", splits)
    assert_holds(load("imagenet2012", tmp_path), 2, 80)


def test_configs_versions_and_a_set_without_training_images(tmp_path, without_tensorflow):
    v6 = prepare_with_tfds(tmp_path, "cifar10_1/v6", {"test": examples(3, 60)})
    for path in (tmp_path, v6.parent.parent, v6.parent, v6):
        assert_holds(load("cifar10_1/v6", path), 3, 60)
    assert_holds(load("cifar10_1", v6.parent), 3, 60)
    # TFDS's default is v4, so v6 must not stand in for it.
    with pytest.raises(UserError, match=r"tfds:cifar10_1 is not prepared in .*, which has cifar10_1/v6:1\.1\.0"):
        load("cifar10_1", tmp_path)
    with pytest.raises(UserError, match=r"holds cifar10_1/v6:1\.1\.0, not cifar10_1/v4"):
        load("cifar10_1/v4", v6)
    with pytest.raises(UserError, match=r"no labelled split called train. Its splits are: test"):
        load("cifar10_1/v6", tmp_path, "train")

    v4 = prepare_with_tfds(tmp_path, "cifar10_1/v4", {"test": examples(2, 40)})
    assert_holds(load("cifar10_1", tmp_path), 2, 40)
    newer = prepare_with_tfds(tmp_path / "other", "cifar10_1/v4", {"test": examples(4, 90)})
    info = shutil.move(newer, v4.with_name("1.10.0")) / "dataset_info.json"
    info.write_text(info.read_text().replace("1.1.0", "1.10.0"))
    for name in ("cifar10_1", "cifar10_1/v4:1.*.*"):
        assert_holds(load(name, tmp_path), 4, 90)
    assert_holds(load("cifar10_1:1.1.0", tmp_path), 2, 40)
    with pytest.raises(UserError, match=r"holds cifar10_1/v4:1\.1\.0, not cifar10_1:2\.0\.0"):
        load("cifar10_1:2.0.0", v4)


def test_other_kinds_of_data_are_refused(tmp_path):
    prepare_with_tfds(tmp_path, "binarized_mnist", {"test": [{"image": Image.new("L", (28, 28))}]})
    with pytest.raises(UserError, match=r"not have one image and one class label .* features are: image"):
        load("binarized_mnist", tmp_path)


def test_files_that_cannot_be_read_are_explained(tmp_path, monkeypatch):
    version = prepare_with_tfds(tmp_path, "cifar10_1/v4", {"test": examples(2, 40)})
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "array_record.python.array_record_module", None)
        with pytest.raises(UserError, match="pip install array-record"):
            load("cifar10_1", tmp_path)
    shard, info = next(version.glob("*.array_record-*")), version / "dataset_info.json"
    shard.rename(shard.with_name(shard.name.replace("array_record", "parquet")))
    info.write_text(info.read_text().replace("array_record", "parquet"))
    with pytest.raises(UserError, match="only the file formats ArrayRecord and TFRecord"):
        load("cifar10_1", tmp_path)


def test_preparing_needs_tensorflow(tmp_path, without_tensorflow):
    with pytest.raises(UserError, match=r"tfds:svhn_cropped is not prepared in .*\n.*pip install tensorflow-cpu"):
        load("svhn_cropped", tmp_path)
    assert not any(tmp_path.iterdir())


def test_a_set_whose_builder_unpickles_is_not_prepared(tmp_path, monkeypatch):
    set_tensorflow(monkeypatch, installed=True)
    monkeypatch.delattr("subprocess.run")
    with pytest.raises(UserError, match="unpickles a file"):
        load("cifar10_n", tmp_path)


@pytest.mark.slow
def test_the_preparing_process_reports_its_error(tmp_path, monkeypatch):
    set_tensorflow(monkeypatch, installed=True)
    with pytest.raises(
        UserError, match=r"could not prepare mnsit .*\nUnknown TFDS data set 'mnsit'. Did you mean 'mnist'"
    ):
        load("mnsit", tmp_path)


@pytest.mark.slow
@pytest.mark.skipif(importlib.util.find_spec("tensorflow") is None, reason="needs TensorFlow")
def test_preparing_with_tensorflow(tmp_path):
    """ImageNet's builder downloads nothing: it takes its archives from downloads/manual, and has no checksums."""
    with pytest.raises(UserError, match="could not prepare imagenet2012"):
        load("imagenet2012", tmp_path)
    inner = {
        f"{name}.tar": archive_bytes({f"{name}_1.JPEG": flat(70 + n)}, "", "w")
        for n, name in enumerate(("n01440764", "n01443537"))
    }
    contents = {"train": inner, "val": {"ILSVRC2012_val_00000001.JPEG": flat(90)}, "test": {"1.JPEG": flat(0)}}
    archives = {f"ILSVRC2012_img_{part}.tar": archive_bytes(files, "", "w") for part, files in contents.items()}
    write_folder(tmp_path / "downloads/manual", archives)
    assert_holds(load("imagenet2012", tmp_path, "train"), 2, 70)
    assert load("imagenet2012", tmp_path).labels.tolist() == [65]
    assert list(tmp_path.glob("imagenet2012/*/*.tfrecord-*"))


@pytest.mark.parametrize("name", ["digits", "tfds:svhn_cropped", "tfds:cifar10_1/v6:1.*.*", "tfds:imagenette/160px-v2"])
def test_good_names(name):
    check_name(name)


@pytest.mark.parametrize(
    "name", ["mnist", "tfds:", "tfds:../mnist", "tfds:mnist/..", "tfds:mnist:3", "tfds:hub:mnist", "tfds:a.b", "a.b:c"]
)
def test_bad_names(name):
    with pytest.raises(UserError, match="tfds:NAME"):
        check_name(name)
