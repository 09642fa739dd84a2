"""Provides `load_data`, which reads a data set in the form that `evaluate` takes."""

import logging
import os
import statistics
from typing import Any

import numpy as np

from arobust import data
from arobust.config import recipes
from arobust.data.split import SplitName, evenly_spaced
from arobust.errors import UserError, unknown

logger = logging.getLogger(__name__)

_MOST_BYTES_IN_MEMORY = 4 * 2**30


def load_data(
    name: str,
    split: SplitName = "test",
    *,
    directory: str | os.PathLike[str] | None = None,
    examples: int | None = None,
    class_order: data.ClassOrder | None = None,
    interpolation: data.Interpolation = "bilinear",
) -> tuple[Any, np.ndarray]:
    """Loads labelled images, without augmentation, and downloads them first if need be.

    Args:
        name: The data set: "cifar10", "cifar100", "imagenette", "imagenet", "digits", "custom" or "tfds:NAME".
        split: "test" or "train".
        directory: Where the data is, as for `data.dir`. By default it is the folder of tensorflow-datasets.
        examples: How many to take from the start; by default all. Data that is sorted by class gives some of each.
        class_order: How class folders that are numbered get their labels: "numeric" (2 before 10), as in ImageNetV2
            and by default, or "alphabetical" (10 before 2), as in torchvision's `ImageFolder`.
        interpolation: "bilinear" or "bicubic", for images that are resized.

    Returns:
        The images as float32 NHWC pixels in [0, 1], and their integer labels. The images are resized and cropped as
        the data set's recipe says. Without one, equal squares and small images keep about their size, and others are
        treated as ImageNet's. Over 4 GiB come as an object that decodes those that are indexed.

    Example:
        >>> images, labels = load_data("digits", examples=100)
        >>> images.shape, images.dtype.name, labels.shape
        ((100, 8, 8, 3), 'float32', (100,))
    """
    if examples is not None and examples < 1:
        raise UserError(f"examples must be at least 1, or None for all. It is {examples}.")
    if interpolation not in data.INTERPOLATIONS:
        raise unknown("interpolation", interpolation, data.INTERPOLATIONS)
    whole = data.load_split(name, os.fspath(directory or ""), split, class_order=class_order)
    found, (size, crop_fraction) = whole.first(examples or 0), _size_and_crop(name, whole)
    for note in filter(None, [*found.notes, data.resizing_note(found, size, crop_fraction)]):
        logger.warning("%s", note.text)
    if found.order_is_ambiguous and not class_order:
        logger.warning(
            "The class folders are labelled by number (2 before 10). For weights that were trained with torchvision's "
            'ImageFolder, pass class_order="alphabetical". To confirm this order, pass class_order="numeric".'
        )
    images = data.EvaluationImages(found, size, crop_fraction, interpolation=interpolation)
    return images[:] if 4 * np.prod(images.shape) <= _MOST_BYTES_IN_MEMORY else images, np.array(found.labels)


def _size_and_crop(name: str, split: data.Split) -> tuple[int, float]:
    options = recipes.recipe_settings(name if name in recipes.RECIPES else "imagenet").data
    if name in recipes.RECIPES:
        return options.image_size, options.test_crop_fraction
    shapes = [split.images[row].shape[:2] for row in evenly_spaced(len(split), 100)]
    if len({side for shape in shapes for side in shape}) == 1:
        return shapes[0][0], 1.0
    if data.own_size(split, options.image_size, options.test_crop_fraction) == options.image_size:
        return options.image_size, options.test_crop_fraction
    # Small images get the size of the smallest, but a stray thumbnail must not shrink all the others.
    sides = [min(shape) for shape in shapes]
    least = statistics.median_low(sides) / 2
    return min(options.image_size, *(side for side in sides if side >= least)), 1.0
