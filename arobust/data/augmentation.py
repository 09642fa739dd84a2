"""The augmentations that a config can name. Each maps a uint8 HWC image to one of the same size."""

import functools
from collections.abc import Callable

import numpy as np

from arobust.data.autoaugment import CIFAR10_POLICY, autoaugment

Augmentation = Callable[[np.ndarray, np.random.Generator], np.ndarray]

_PADDING = 4


def pad_crop(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A random crop of the image with 4 black pixels added on every side."""
    height, width, channels = image.shape
    # np.pad is several times slower on images this small.
    padded = np.zeros((height + 2 * _PADDING, width + 2 * _PADDING, channels), image.dtype)
    padded[_PADDING:-_PADDING, _PADDING:-_PADDING] = image
    top, left = rng.integers(2 * _PADDING + 1, size=2)
    return padded[top : top + height, left : left + width]


def flip(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Swaps left and right, half of the time."""
    return image[:, ::-1] if rng.random() < 0.5 else image


AUGMENTATIONS: dict[str, Augmentation] = {
    "autoaugment_cifar10": functools.partial(autoaugment, CIFAR10_POLICY),
    "pad_crop": pad_crop,
    "flip": flip,
}
