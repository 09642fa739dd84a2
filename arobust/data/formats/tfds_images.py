"""Streaming the images of a tensorflow-datasets directory, put back in the order of their file names."""

import dataclasses
import io
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from arobust.data.formats import image_decoding, index_cache, tfds_directory
from arobust.data.formats.image_index import StreamedImages, index_rows, labelled
from arobust.data.split import Split, SplitName

# ImageNet's "test" split has no labels.
TFDS_SPLITS: dict[SplitName, str] = {"train": "train", "test": "validation"}

_SCANNERS = 4


def read(version: Path, name: str, split: SplitName) -> Split:
    """A split of the data set `name`. Labels and names are inside the records, so the first call reads them all."""
    lengths, class_names = tfds_directory.describe(version, name, TFDS_SPLITS[split])
    shards = list(lengths)

    def summarise(features: Any) -> tuple[str, str, int]:
        content, label = tfds_directory.image_and_label(features, len(class_names))
        file_name = features["file_name"].bytes_list.value[0].decode() if "file_name" in features else ""
        try:
            image_decoding.check(io.BytesIO(content))
        except Exception as error:
            raise ValueError(f"its image {file_name or 'without a name'} is unreadable: {error}") from error
        return class_names[label], file_name, len(content)

    def scan_shard(number: int) -> np.ndarray:
        examples = tfds_directory.read_shard(shards[number], lengths[shards[number]], summarise)
        return index_rows(number, ((group, file, position, size) for position, (group, file, size) in examples.items()))

    def scan() -> np.ndarray:
        with ThreadPoolExecutor(_SCANNERS) as pool:
            return np.concatenate(list(pool.map(scan_shard, range(len(shards)))))

    def open_record(shard: Path, entry: np.void) -> BinaryIO:
        content, _ = tfds_directory.read_example(
            shard, int(entry["position"]), lambda features: tfds_directory.image_and_label(features, len(class_names))
        )
        return io.BytesIO(content)

    found = StreamedImages(shards, index_cache.index(shards, scan), open_record)
    notes = tfds_directory.read_notes(version)
    if not found.name(0):
        notes += (
            f"This TFDS copy of {name} stores no file names, so each class of its {split} split is in TFDS's order, "
            "and a subset has other images than one from the official files.",
        )
    return dataclasses.replace(labelled(found, sorted(class_names)), notes=notes)
