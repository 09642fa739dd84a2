"""Streaming the images of a tensorflow-datasets directory, put back in the order of their file names."""

import dataclasses
import io
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from arobust.data import cache, images, prepared
from arobust.data.split import Split, SplitName
from arobust.data.streamed import StreamedImages, index_rows, labelled

# ImageNet's "test" split has no labels.
TFDS_SPLITS: dict[SplitName, str] = {"train": "train", "test": "validation"}

_SCANNERS = 4


def read(version: Path, name: str, split: SplitName) -> Split:
    """A split of the data set `name`. Labels and names are inside the records, so the first call reads them all."""
    lengths, class_names = prepared.describe(version, name, TFDS_SPLITS[split])
    shards = list(lengths)

    def summarise(features: Any) -> tuple[str, str, int]:
        content, label = prepared.image_and_label(features, len(class_names))
        file_name = features["file_name"].bytes_list.value[0].decode() if "file_name" in features else ""
        try:
            images.check(io.BytesIO(content))
        except Exception as error:
            raise ValueError(f"its image {file_name or 'without a name'} is unreadable: {error}") from error
        return class_names[label], file_name, len(content)

    def scan_shard(number: int) -> np.ndarray:
        examples = prepared.read_shard(shards[number], lengths[shards[number]], summarise)
        return index_rows(number, ((group, file, position, size) for position, (group, file, size) in examples.items()))

    def scan() -> np.ndarray:
        with ThreadPoolExecutor(_SCANNERS) as pool:
            return np.concatenate(list(pool.map(scan_shard, range(len(shards)))))

    def open_record(shard: Path, entry: np.void) -> BinaryIO:
        content, _ = prepared.read_example(
            shard, int(entry["position"]), lambda features: prepared.image_and_label(features, len(class_names))
        )
        return io.BytesIO(content)

    found = StreamedImages(shards, cache.index(shards, scan), open_record)
    notes = prepared.read_notes(version)
    if not found.name(0):
        notes += (
            f"This TFDS copy of {name} stores no file names, so each class of its {split} split is in TFDS's order, "
            "and a subset has other images than one from the official files.",
        )
    return dataclasses.replace(labelled(found, sorted(class_names)), notes=notes)
