"""Reads CIFAR from a directory of tensorflow-datasets (TFDS), in the publisher's order."""

import functools
import io
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from arobust.data.datasets.cifar_editions import IMAGE_SHAPE, Cifar
from arobust.data.formats import tfds_directory
from arobust.data.split import Split, SplitName


def read(cifar: Cifar, version: Path, split: SplitName) -> Split:
    """Reads a split from the TFDS directory `version`, and undoes TFDS's shuffling of the examples."""
    description = tfds_directory.describe(version, cifar.tfds_name)
    shards = description.shards(split)
    decode = functools.partial(_decode, description)
    examples = [each for shard in shards for each in tfds_directory.read_shard(shard, shards[shard], decode).values()]
    _, images, labels = zip(*sorted(examples, key=lambda example: example[0]), strict=True)
    return Split(np.stack(images), np.array(labels, np.int32), cifar.class_names, tfds_directory.read_notes(version))


def _decode(description: tfds_directory.Description, features: Any) -> tuple[int, np.ndarray, int]:
    """Returns an example's official position (from an id such as "test_00042"), its image and its label."""
    if "id" not in features:
        raise ValueError("its examples lack an id")
    position = int(features["id"].bytes_list.value[0].rpartition(b"_")[2])
    content, label = description.image_and_label(features)
    with Image.open(io.BytesIO(content), formats=["PNG"]) as image:
        if image.size != IMAGE_SHAPE[:2]:
            raise ValueError(f"it has an image of {image.width}x{image.height} pixels")
        return position, np.asarray(image.convert("RGB")), label
