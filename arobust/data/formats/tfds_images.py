"""Reads the images and labels of one split of a tensorflow-datasets (TFDS) directory."""

import io
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from arobust.data.formats import image_decoding, index_cache, tfds_directory
from arobust.data.formats.image_index import StreamedImages, index_rows, labelled
from arobust.data.formats.tfds_directory import Description
from arobust.data.split import Note, Split

# Images of one size are decoded once if they fit in this much memory, since small ones are slow to read one by one.
# A split's fingerprint depends on which way it is read, so this must not change.
MAX_DECODED_BYTES = 2 * 2**30

_SCANNERS = 4
_NO_LABEL = -1


def has_labels(description: Description, split: str) -> bool:
    """Tells from its first example whether a split is labelled."""
    shard = next(shard for shard, length in description.shards(split).items() if length)
    return tfds_directory.read_example(shard, 0, description.label) != _NO_LABEL


def read_in_stored_order(description: Description, split: str, *, exif_rotation: bool, needs_names: bool) -> Split:
    """Reads a split in the shuffled order in which TFDS stores it, with TFDS's own labels.

    Images of one size are decoded into memory at once, unless `needs_names` asks for their file names.
    """
    height, width = description.image_size
    count = sum(description.shards(split).values())
    if height and width and math.prod((count, height, width, 3)) <= MAX_DECODED_BYTES and not needs_names:
        return _decode_all(description, split, exif_rotation)
    found = _index(description, split)
    return Split(found, found.labels(description.class_names), description.class_names)


def read_by_file_name(description: Description, split: str) -> Split:
    """Reads a split as if from class folders: the classes are sorted by name, and their images by file name."""
    found = _index(description, split)
    data = labelled(found, sorted(description.class_names)).with_notes(*tfds_directory.read_notes(description.folder))
    unnamed = (
        f"This TFDS copy of {description.name} stores no file names, so each class of its {split} split is in TFDS's "
        "order, and a subset has other images than one from the official files."
    )
    return data if found.name(0) else data.with_notes(Note("unofficial", unnamed))


def _decode_all(description: Description, split: str, exif_rotation: bool) -> Split:
    shards = description.shards(split)
    height, width = description.image_size
    images = np.empty((sum(shards.values()), height, width, 3), np.uint8)
    labels: list[int] = []

    def store(features: Any) -> None:
        content, label = description.image_and_label(features)
        image = image_decoding.decode(io.BytesIO(content), exif_rotation=exif_rotation)
        if image.shape != images.shape[1:]:
            raise ValueError(f"it has an image of {image.shape[1]}x{image.shape[0]} pixels, not {width}x{height}")
        images[len(labels)] = image
        labels.append(label)

    for shard, length in shards.items():
        tfds_directory.read_shard(shard, length, store)
    return Split(images, np.array(labels, np.int32), description.class_names)


def _index(description: Description, split: str) -> StreamedImages:
    """Lists a split's images in stored order. Labels and names are in the records, so the first call reads them all."""
    lengths = description.shards(split)
    shards = list(lengths)

    def summarise(features: Any) -> tuple[str, str, int]:
        content, label = description.image_and_label(features)
        file_name = features["file_name"].bytes_list.value[0].decode() if "file_name" in features else ""
        try:
            image_decoding.check(io.BytesIO(content))
        except Exception as error:
            raise ValueError(f"its image {file_name or 'without a name'} is unreadable: {error}") from error
        return description.class_names[label], file_name, len(content)

    def scan_shard(number: int) -> np.ndarray:
        examples = tfds_directory.read_shard(shards[number], lengths[shards[number]], summarise)
        return index_rows(number, ((group, file, position, size) for position, (group, file, size) in examples.items()))

    def scan() -> np.ndarray:
        with ThreadPoolExecutor(_SCANNERS) as pool:
            return np.concatenate(list(pool.map(scan_shard, range(len(shards)))))

    def open_record(shard: Path, entry: np.void) -> BinaryIO:
        content, _ = tfds_directory.read_example(shard, int(entry["position"]), description.image_and_label)
        return io.BytesIO(content)

    return StreamedImages(shards, index_cache.index(shards, scan), open_record)
