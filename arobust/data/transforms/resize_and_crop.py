"""Brings an image to a model's size, pixel for pixel as torchvision's transforms do on Pillow images."""

import math
from typing import Literal

import numpy as np
from PIL import Image

Interpolation = Literal["bilinear", "bicubic"]
INTERPOLATIONS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}

_AREAS = (0.08, 1.0)
_ASPECTS = (3 / 4, 4 / 3)
_ATTEMPTS = 10
# Beyond this aspect ratio only the centre is scaled, since scaling the whole image could take gigabytes.
_THINNEST = 100


def scaled_short_side(size: int, crop_fraction: float) -> int:
    """Returns the length that `central_square` gives an image's short side before it crops."""
    return math.floor(round(size / crop_fraction, 6))


def central_square(
    image: np.ndarray, size: int, crop_fraction: float = 1.0, interpolation: Interpolation = "bilinear"
) -> np.ndarray:
    """Scales the short side to `size / crop_fraction`, rounded down, and keeps the central `size` by `size`.

    `image` is uint8, or float32 in [0, 1].
    """
    short = scaled_short_side(size, crop_fraction)
    height, width = image.shape[:2]
    if height == width == short == size:
        return image
    if image.ndim == 3 and image.dtype == np.float32:  # Pillow has floats only with one channel.
        planes = [central_square(plane, size, crop_fraction, interpolation) for plane in np.moveaxis(image, 2, 0)]
        return np.dstack(planes).clip(0, 1)
    wide, high = (int(short * side / min(height, width)) for side in (width, height))
    left, top = round((wide - size) / 2), round((high - size) / 2)
    picture = Image.fromarray(image)
    if max(wide, high) > _THINNEST * short:
        box = (left * width / wide, top * height / high, (left + size) * width / wide, (top + size) * height / high)
        return np.asarray(picture.resize((size, size), INTERPOLATIONS[interpolation], box))
    scaled = picture.resize((wide, high), INTERPOLATIONS[interpolation])
    return np.asarray(scaled.crop((left, top, left + size, top + size)))


def random_resized_crop(
    image: np.ndarray, rng: np.random.Generator, size: int | None = None, interpolation: Interpolation = "bilinear"
) -> np.ndarray:
    """Crops a random part of the image, and scales it to `size` by `size` or, by default, to the image's own shape."""
    height, width = image.shape[:2]
    top, left, high, wide = random_box(height, width, rng)
    part = Image.fromarray(image[top : top + high, left : left + wide])
    return np.asarray(part.resize((size or width, size or height), INTERPOLATIONS[interpolation]))


def random_box(height: int, width: int, rng: np.random.Generator) -> tuple[int, int, int, int]:
    """Draws the top, left, height and width of a box with 8% to 100% of the area and an aspect ratio of 3/4 to 4/3."""
    for _ in range(_ATTEMPTS):
        area = height * width * rng.uniform(*_AREAS)
        aspect = math.exp(rng.uniform(math.log(_ASPECTS[0]), math.log(_ASPECTS[1])))
        high, wide = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 1 <= high <= height and 1 <= wide <= width:
            return int(rng.integers(height - high + 1)), int(rng.integers(width - wide + 1)), high, wide
    # The largest central box of an allowed shape.
    high, wide = min(height, round(width / _ASPECTS[0])), min(width, round(height * _ASPECTS[1]))
    return (height - high) // 2, (width - wide) // 2, high, wide
