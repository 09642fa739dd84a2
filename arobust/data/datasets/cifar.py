"""Loads CIFAR-10 or CIFAR-100 from whichever copy is on disk, and downloads it if there is none."""

import functools
import io
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from arobust.data.datasets import download
from arobust.data.datasets.cifar_editions import IMAGE_SHAPE, Cifar, difference_notes, read_cifar
from arobust.data.formats import tfds_directory
from arobust.data.split import Split, SplitName


def load_cifar(cifar: Cifar, path: Path, split: SplitName) -> Split:
    """Loads a split from `path`, with notes on how it differs from the official one."""
    data = _find_and_read(cifar, path, split)
    return data.with_notes(*difference_notes(cifar, data, split))


def _find_and_read(cifar: Cifar, path: Path, split: SplitName) -> Split:
    """Tries the places that may hold the data, fastest to read first."""
    if path.is_file():
        return _read_archive(cifar, path, split)
    folders = [path, *(path / name for name in cifar.folders)]
    for folder in folders:
        if any(all((folder / name).is_file() for name in names) for names in cifar.editions(split)):
            return read_cifar(cifar, folder, split)
    for name in cifar.archives:
        if (path / name).is_file():
            return _read_archive(cifar, path / name, split)
    if version := tfds_directory.find(path, cifar.tfds_name):
        return _read_tfds(cifar, version, split)
    # Part of a copy is a mistake to report (reading it names the missing files), not a reason to download.
    files = [name for each in cifar.batches for names in cifar.editions(each) for name in names]
    for folder in folders:
        if (folder.name in cifar.folders and folder.is_dir()) or any((folder / f).is_file() for f in files):
            return read_cifar(cifar, folder, split)
    archive = download.fetch(cifar.title, cifar.download, path, functools.partial(_check_archive, cifar))
    return _read_archive(cifar, archive, split)


def _read_archive(cifar: Cifar, archive: Path, split: SplitName) -> Split:
    return read_cifar(cifar, archive, split).with_notes(*download.notes(archive))


def _check_archive(cifar: Cifar, archive: Path) -> None:
    for split in cifar.batches:
        read_cifar(cifar, archive, split)


def _read_tfds(cifar: Cifar, version: Path, split: SplitName) -> Split:
    """Reads a split from the TFDS directory `version`, and undoes TFDS's shuffling of the examples."""
    description = tfds_directory.describe(version, cifar.tfds_name)
    shards = description.shards(split)
    decode = functools.partial(_decode_example, description)
    examples = [each for shard in shards for each in tfds_directory.read_shard(shard, shards[shard], decode).values()]
    _, images, labels = zip(*sorted(examples, key=lambda example: example[0]), strict=True)
    return Split(np.stack(images), np.array(labels, np.int32), cifar.class_names, tfds_directory.read_notes(version))


def _decode_example(description: tfds_directory.Description, features: Any) -> tuple[int, np.ndarray, int]:
    """Returns an example's official position (from an id such as "test_00042"), its image and its label."""
    if "id" not in features:
        raise ValueError("its examples lack an id")
    position = int(features["id"].bytes_list.value[0].rpartition(b"_")[2])
    content, label = description.image_and_label(features)
    with Image.open(io.BytesIO(content), formats=["PNG"]) as image:
        if image.size != IMAGE_SHAPE[:2]:
            raise ValueError(f"it has an image of {image.width}x{image.height} pixels")
        return position, np.asarray(image.convert("RGB")), label
