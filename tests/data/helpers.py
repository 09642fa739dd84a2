"""Miniature data sets, and writers for the official formats that share no code with the readers."""

import io
import pickle
import struct
import tarfile
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image

BATCHES = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]
PER_BATCH = 12
ARCHIVE = "cifar-10-binary.tar.gz"

_rng = np.random.default_rng(0)
IMAGES = _rng.integers(256, size=(6 * PER_BATCH, 32, 32, 3), dtype=np.uint8)
LABELS = _rng.integers(10, size=6 * PER_BATCH)
ROWS = {"train": slice(5 * PER_BATCH), "test": slice(5 * PER_BATCH, None)}


def assert_is_miniature(data, split):
    np.testing.assert_array_equal(data.images, IMAGES[ROWS[split]], strict=True)
    np.testing.assert_array_equal(data.labels, LABELS[ROWS[split]].astype(np.int32), strict=True)
    assert data.class_names[::9] == ("airplane", "truck")


def batches():
    """Each file's name, its rows of red, green and blue planes, and its labels."""
    planes = np.concatenate([IMAGES[..., channel].reshape(-1, 1024) for channel in range(3)], axis=1)
    return zip(BATCHES, np.split(planes, 6), LABELS.reshape(6, -1).tolist(), strict=True)


def binary_files():
    return {
        f"{name}.bin": b"".join(bytes([label]) + row.tobytes() for row, label in zip(rows, labels, strict=True))
        for name, rows, labels in batches()
    }


def python_files():
    return {name: python2_pickle(rows, labels) for name, rows, labels in batches()}


def python2_pickle(rows, labels):
    """Python 2's protocol 2, where text and pixels alike are 8-bit strings. Python 3 cannot write it."""

    def string(value):
        return pickle.BINSTRING + struct.pack("<i", len(value)) + value

    def integers(*values):
        return b"".join(pickle.BININT + struct.pack("<i", value) for value in values)

    def call(name, *arguments):
        return pickle.GLOBAL + name + group(*arguments) + pickle.REDUCE

    def group(*items):
        return pickle.MARK + b"".join(items) + pickle.TUPLE

    dtype = call(b"numpy\ndtype\n", string(b"u1"), integers(0, 1))
    dtype += group(integers(3), string(b"|"), pickle.NONE * 3, integers(-1, -1, 0)) + pickle.BUILD
    ndarray = pickle.GLOBAL + b"numpy\nndarray\n"
    array = call(b"numpy.core.multiarray\n_reconstruct\n", ndarray, group(integers(0)), string(b"b"))
    array += group(integers(1), group(integers(*rows.shape)), dtype, pickle.NEWFALSE, string(rows.tobytes()))
    array += pickle.BUILD
    items = string(b"data") + array + string(b"labels") + pickle.MARK + integers(*labels) + pickle.LIST
    items += string(b"batch_label") + string(b"training batch 1 of 5")
    return pickle.PROTO + b"\x02" + pickle.MARK + items + pickle.DICT + pickle.STOP


def write_folder(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def archive_bytes(files, folder="cifar-10-batches-bin", mode="w:gz"):
    """Members are in reverse, as the official archives are not in order either."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as archive:
        for name, content in reversed(files.items()):
            member = tarfile.TarInfo(f"{folder}/{name}" if folder else name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def convert_to_tfrecord(version):
    """What the stock builder leaves by default, written with tensorboardX's implementation of the format."""
    from array_record.python.array_record_module import ArrayRecordReader
    from tensorboardX.record_writer import RecordWriter

    for shard in list(version.glob("*.array_record-*")):
        writer = RecordWriter(str(shard.with_name(shard.name.replace("array_record", "tfrecord"))))
        for record in ArrayRecordReader(str(shard)).read_all():
            writer.write(record)
        writer.close()
        shard.unlink()
    info = version / "dataset_info.json"
    info.write_text(info.read_text().replace("array_record", "tfrecord"))


def encode(picture, kind="PNG", **options):
    buffer = io.BytesIO()
    (Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture).save(buffer, kind, **options)
    return buffer.getvalue()


def flat(shade):
    """A JPEG of one shade of gray, which JPEG stores exactly."""
    return encode(np.full((10, 12, 3), shade, np.uint8), "JPEG", quality=100)


def shades(split):
    return [int(split.images[row][0, 0, 0]) for row in range(len(split))]


def pgm(shade):
    """A gray image in a format without compression, so that its bytes do not depend on Pillow's version."""
    return b"P5 2 2 255\n" + bytes([shade]) * 4


def visible(folder):
    return sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))


def prepare_with_tfds(root, name, splits, **options):
    """Has TFDS's own builder for `name` write `splits`, each a list of examples. Returns the version's folder."""
    import tensorflow_datasets as tfds

    builder = tfds.builder(name, data_dir=root, file_format="array_record")
    generators = {split: enumerate(examples) for split, examples in splits.items()}
    with mock.patch.object(type(builder), "_split_generators", lambda self, dl_manager: generators):
        builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False, **options))
    return Path(builder.data_dir)
