"""Provides `load_data`, which reads a data set in the form that `evaluate` takes."""

import logging
import os
from typing import Any

import numpy as np

from arobust import data
from arobust.config import recipes
from arobust.data.split import SplitName, evenly_spaced
from arobust.errors import UserError

logger = logging.getLogger(__name__)

_MOST_BYTES_IN_MEMORY = 4 * 2**30


def load_data(
    name: str,
    split: SplitName = "test",
    *,
    directory: str | os.PathLike[str] | None = None,
    examples: int | None = None,
) -> tuple[Any, np.ndarray]:
    """Loads labelled images, without augmentation, and downloads them first if need be.

    Args:
        name: The data set: "cifar10", "cifar100", "imagenette", "imagenet", "digits", "custom" or "tfds:NAME".
        split: "test" or "train".
        directory: Where the data is, as for `data.dir`. By default it is the folder of tensorflow-datasets.
        examples: How many to take from the start; by default all. Data that is sorted by class gives some of each.

    Returns:
        The images as float32 NHWC pixels in [0, 1], and their integer labels. The images are resized and cropped as
        the data set's recipe says. Without a recipe they keep their size if they are equal squares, and otherwise are
        treated as ImageNet's. More than 4 GiB of them come as an object that decodes those that are indexed.

    Example:
        >>> images, labels = load_data("digits", examples=100)
        >>> images.shape, images.dtype.name, labels.shape
        ((100, 8, 8, 3), 'float32', (100,))
    """
    if examples is not None and examples < 1:
        raise UserError(f"examples must be at least 1, or None for all. It is {examples}.")
    found = data.load_split(name, os.fspath(directory or ""), split).first(examples or 0)
    options = recipes.recipe_settings(name if name in recipes.RECIPES else "imagenet").data
    size, crop_fraction = options.image_size, options.test_crop_fraction
    if name not in recipes.RECIPES:
        sides = {side for row in evenly_spaced(len(found), 100) for side in found.images[row].shape[:2]}
        size, crop_fraction = (sides.pop(), 1.0) if len(sides) == 1 else (size, crop_fraction)
    for note in filter(None, [*found.notes, data.resizing_note(found, size, crop_fraction)]):
        logger.warning("%s", note.text)
    images = data.EvaluationImages(found, size, crop_fraction)
    return images[:] if 4 * np.prod(images.shape) <= _MOST_BYTES_IN_MEMORY else images, np.array(found.labels)
