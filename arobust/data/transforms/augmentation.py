"""Defines the augmentations that a config can name. Each maps a uint8 HWC image to one of the same size."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image, ImageEnhance

from arobust.data.transforms.autoaugment import CIFAR10_POLICY, IMAGENET_POLICY, autoaugment
from arobust.data.transforms.resize_and_crop import Interpolation, central_square, random_resized_crop
from arobust.errors import unknown

Augmentation = Callable[[np.ndarray, np.random.Generator], np.ndarray]

_PADDING = 4
_SHIFT = 2


def pad_crop(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Adds 4 black pixels on every side, and crops at random back to the original size."""
    height, width, channels = image.shape
    # np.pad is several times slower on images this small.
    padded = np.zeros((height + 2 * _PADDING, width + 2 * _PADDING, channels), image.dtype)
    padded[_PADDING:-_PADDING, _PADDING:-_PADDING] = image
    top, left = rng.integers(2 * _PADDING + 1, size=2)
    return padded[top : top + height, left : left + width]


def reflect_pad_crop(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Adds 4 pixels on every side by mirroring the image about its edge, and crops at random back to its size."""
    for axis, start in enumerate(rng.integers(2 * _PADDING + 1, size=2)):
        length = image.shape[axis]
        image = image.take(_reflected(length)[start : start + length], axis)
    return image


@functools.cache
def _reflected(length: int) -> np.ndarray:
    return np.pad(np.arange(length), _PADDING, mode="reflect")


def shift(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Moves the image by up to 2 pixels along each axis, and repeats its edge where that leaves a gap."""
    for axis, offset in enumerate(rng.integers(-_SHIFT, _SHIFT + 1, size=2)):
        image = image.take(np.arange(image.shape[axis]) + offset, axis, mode="clip")
    return image


def flip(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Mirrors the image left to right with probability 1/2."""
    return image[:, ::-1] if rng.random() < 0.5 else image


def _turn_hue(picture: Image.Image, turns: float) -> Image.Image:
    hue, saturation, value = picture.convert("HSV").split()
    offset = int(255 * turns)
    hue = hue.point([(level + offset) % 256 for level in range(256)])
    return Image.merge("HSV", (hue, saturation, value)).convert("RGB")


# Maps each adjustment to its function and to the largest change, up or down, that is drawn for it.
JITTERS: dict[str, tuple[Callable[[Image.Image, float], Image.Image], float]] = {
    "brightness": (lambda picture, change: ImageEnhance.Brightness(picture).enhance(1 + change), 0.2),
    "contrast": (lambda picture, change: ImageEnhance.Contrast(picture).enhance(1 + change), 0.2),
    "saturation": (lambda picture, change: ImageEnhance.Color(picture).enhance(1 + change), 0.2),
    "hue": (_turn_hue, 0.1),
}


def color_jitter(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Changes brightness, contrast, saturation and hue in a random order, as ColorJitter(0.2, 0.2, 0.2, 0.1) does."""
    picture, jitters = Image.fromarray(image), list(JITTERS.values())
    for index in rng.permutation(len(jitters)):
        adjust, limit = jitters[index]
        picture = adjust(picture, rng.uniform(-limit, limit))
    return np.asarray(picture)


AUGMENTATIONS: dict[str, Augmentation] = {
    "autoaugment_cifar10": functools.partial(autoaugment, CIFAR10_POLICY),
    "autoaugment_imagenet": functools.partial(autoaugment, IMAGENET_POLICY),
    "pad_crop": pad_crop,
    "reflect_pad_crop": reflect_pad_crop,
    "shift": shift,
    "random_resized_crop": random_resized_crop,
    "flip": flip,
    "color_jitter": color_jitter,
}


def check_augmentations(names: Sequence[str]) -> None:
    for name in names:
        if name not in AUGMENTATIONS:
            raise unknown("augmentation", name, AUGMENTATIONS)


def steps_for(names: Sequence[str], image_size: int, interpolation: Interpolation = "bilinear") -> list[Augmentation]:
    """Returns the functions that, applied in order, augment an image of any shape and make it `image_size` square."""
    check_augmentations(names)
    steps = [AUGMENTATIONS[name] for name in names]
    if random_resized_crop not in steps:
        return [lambda image, _: central_square(image, image_size, interpolation=interpolation), *steps]
    crop = functools.partial(random_resized_crop, size=image_size, interpolation=interpolation)
    return [crop if step is random_resized_crop else step for step in steps]
