"""Describes CIFAR-10 and CIFAR-100, and reads their two official editions, binary and Python.

Krizhevsky, Learning Multiple Layers of Features from Tiny Images, 2009.
"""

import dataclasses
import pickle
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from arobust.data.datasets.download import Download
from arobust.data.formats import safe_pickle
from arobust.data.formats.folder_or_archive import read_files
from arobust.data.split import Note, Split, SplitName, size_notes
from arobust.errors import UserError

IMAGE_SHAPE = (32, 32, 3)
_PIXEL_BYTES = 32 * 32 * 3


@dataclasses.dataclass(frozen=True)
class Cifar:
    """Holds the published facts about one CIFAR data set: its classes, its sizes and the names of its files."""

    title: str
    tfds_name: str
    class_names: tuple[str, ...]
    # The Python edition's file names; the binary edition adds ".bin".
    batches: Mapping[SplitName, tuple[str, ...]]
    folders: tuple[str, ...]
    archives: tuple[str, ...]
    download: Download
    # A binary record starts with this many labels, of which the last is the finest.
    label_bytes: int
    label_key: str
    examples: Mapping[SplitName, int]
    # The `Split.fingerprint` of each official split, where it is known.
    fingerprints: Mapping[SplitName, str] = dataclasses.field(default_factory=dict)

    def editions(self, split: SplitName) -> tuple[tuple[str, ...], ...]:
        """Returns a split's file names in the binary edition and in the Python edition, each in the official order."""
        return tuple(f"{name}.bin" for name in self.batches[split]), self.batches[split]


CIFAR10 = Cifar(
    title="CIFAR-10",
    tfds_name="cifar10",
    class_names=("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"),
    batches={"train": tuple(f"data_batch_{number}" for number in range(1, 6)), "test": ("test_batch",)},
    folders=("cifar-10-batches-bin", "cifar-10-batches-py"),
    archives=("cifar-10-binary.tar.gz", "cifar-10-python.tar.gz"),
    # Size and checksum as recorded by tensorflow-datasets.
    download=Download(
        base_url="https://www.cs.toronto.edu/~kriz",
        name="cifar-10-binary.tar.gz",
        size=170_052_171,
        sha256="c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
    ),
    label_bytes=1,
    label_key="labels",
    examples={"train": 50_000, "test": 10_000},
    fingerprints={
        "train": "ff8445edacb4f41a5dff29265b2b1c9b186eec2907c41e4d26c7b55c4d4d5436",
        "test": "0f4fe3b4c0a27bc70a71961f912da54346e1190df458a93ed899fc6e3398335c",
    },
)

_CIFAR100_CLASSES = """
apple aquarium_fish baby bear beaver bed bee beetle bicycle bottle bowl boy bridge bus butterfly camel can castle
caterpillar cattle chair chimpanzee clock cloud cockroach couch crab crocodile cup dinosaur dolphin elephant flatfish
forest fox girl hamster house kangaroo keyboard lamp lawn_mower leopard lion lizard lobster man maple_tree motorcycle
mountain mouse mushroom oak_tree orange orchid otter palm_tree pear pickup_truck pine_tree plain plate poppy porcupine
possum rabbit raccoon ray road rocket rose sea seal shark shrew skunk skyscraper snail snake spider squirrel streetcar
sunflower sweet_pepper table tank telephone television tiger tractor train trout tulip turtle wardrobe whale willow_tree
wolf woman worm
"""
CIFAR100 = Cifar(
    title="CIFAR-100",
    tfds_name="cifar100",
    class_names=tuple(_CIFAR100_CLASSES.split()),
    batches={"train": ("train",), "test": ("test",)},
    folders=("cifar-100-binary", "cifar-100-python"),
    archives=("cifar-100-binary.tar.gz", "cifar-100-python.tar.gz"),
    download=dataclasses.replace(
        CIFAR10.download,
        name="cifar-100-binary.tar.gz",
        size=168_513_733,
        sha256="58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec",
    ),
    label_bytes=2,
    label_key="fine_labels",
    examples=CIFAR10.examples,
)


def read_cifar(cifar: Cifar, source: Path, split: SplitName) -> Split:
    """Reads a split from `source`, which is the folder or the archive of either edition."""
    editions = cifar.editions(split)
    contents = read_files(source, [name for names in editions for name in names])
    names = max(editions, key=lambda names: sum(name in contents for name in names))
    if missing := [name for name in names if name not in contents]:
        raise UserError(
            f"{source} lacks {', '.join(missing)}, of {cifar.title}'s {split} split.\n"
            "Fetch the data again, or point --config.data.dir at a complete copy."
        )
    batches = [_read_batch(cifar, source / name, contents.pop(name)) for name in names]
    planes = np.concatenate([pixels for pixels, _ in batches]).reshape(-1, 3, 32, 32)
    return Split(
        images=np.ascontiguousarray(planes.transpose(0, 2, 3, 1)),
        labels=np.concatenate([labels.astype(np.int32) for _, labels in batches]),
        class_names=cifar.class_names,
    )


def difference_notes(cifar: Cifar, data: Split, split: SplitName) -> list[Note]:
    """Returns notes on how `data` differs from the official split, judging by its content alone."""
    if notes := size_notes(cifar.title, split, len(data), cifar.examples[split]):
        return notes
    if split in cifar.fingerprints:
        is_official = data.fingerprint() == cifar.fingerprints[split]
    else:  # Every class has the same number of images.
        is_official = not np.ptp(np.bincount(data.labels, minlength=len(cifar.class_names)))
    text = f"This {cifar.title} {split} split differs from the official one in pixels, labels or order."
    return [] if is_official else [Note("unofficial", text)]


def _read_batch(cifar: Cifar, path: Path, content: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Parses one batch file into pixels (a row of three colour planes for each image) and labels."""
    try:
        if not content:
            raise ValueError("it is empty")
        pixels, labels = (_parse_binary if path.suffix == ".bin" else _parse_python)(cifar, content)
        classes = len(cifar.class_names)
        if (wrong := labels[(labels < 0) | (labels >= classes)]).size:
            raise ValueError(f"it has the label {wrong[0]}, outside 0 to {classes - 1}")
    except (ValueError, pickle.UnpicklingError) as error:
        raise UserError(
            f"{path} is not a valid {cifar.title} file: {error}.\n"
            "Fetch the data again, or point --config.data.dir at another copy."
        ) from error
    return pixels, labels


def _parse_binary(cifar: Cifar, content: bytes) -> tuple[np.ndarray, np.ndarray]:
    record_bytes = cifar.label_bytes + _PIXEL_BYTES
    if len(content) % record_bytes:
        raise ValueError(f"it is truncated ({len(content):,} bytes, in records of {record_bytes:,})")
    records = np.frombuffer(content, np.uint8).reshape(-1, record_bytes)
    return records[:, cifar.label_bytes :], records[:, cifar.label_bytes - 1]


def _parse_python(cifar: Cifar, content: bytes) -> tuple[np.ndarray, np.ndarray]:
    batch = safe_pickle.load_dict(content)
    pixels, labels = batch.get("data"), batch.get(cifar.label_key)
    if not isinstance(pixels, np.ndarray) or pixels.dtype != np.uint8 or pixels.shape[1:] != (_PIXEL_BYTES,):
        raise ValueError(f"its 'data' is not a uint8 array with rows of {_PIXEL_BYTES:,}")
    if not len(pixels):
        raise ValueError("it is empty")
    # Checked first because a few bytes of nested lists can describe an enormous array.
    if isinstance(labels, list | tuple) and all(isinstance(label, int) for label in labels):
        labels = np.array(labels)
    if not isinstance(labels, np.ndarray) or labels.shape != (len(pixels),):
        raise ValueError(f"its {cifar.label_key!r} are not one integer for each image")
    return pixels, labels
