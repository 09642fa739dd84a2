"""Implements the corruptions that change an image's tone, geometry or encoding."""

import io

import numpy as np
from numpy.random import Generator
from PIL import Image
from scipy import ndimage


def to_bytes(pixels: np.ndarray) -> np.ndarray:
    """Converts [0, 1] to uint8 by truncating, as the benchmark's code does, but forgives a rounding error of 1e-6."""
    return (255 * np.clip(pixels, 0, 1) + 1e-6).astype(np.uint8)


def through_jpeg(image: np.ndarray, quality: int) -> np.ndarray:
    """Returns a uint8 image as it is after being saved as a JPEG and read back."""
    encoded = io.BytesIO()
    Image.fromarray(image).save(encoded, "JPEG", quality=quality)
    return np.asarray(Image.open(encoded))


def brightness(pixels: np.ndarray, rng: Generator, gain: float) -> np.ndarray:
    """Adds `gain` to V in HSV. With hue and saturation fixed, that scales the three channels alike."""
    value = pixels.max(axis=-1, keepdims=True)
    return np.minimum(value + gain, 1) * np.divide(pixels, value, out=np.ones_like(pixels), where=value > 0)


def contrast(pixels: np.ndarray, rng: Generator, factor: float) -> np.ndarray:
    """Scales each channel's distance from its mean by `factor`."""
    mean = pixels.mean(axis=(0, 1))
    return mean + factor * (pixels - mean)


def elastic(pixels: np.ndarray, rng: Generator, strength: float, sigma: float, jitter: float) -> np.ndarray:
    """Applies an affine warp that moves three points by up to `jitter` pixels, then a smooth random displacement."""
    side = len(pixels)
    anchors = side // 2 + side // 3 * np.array([(1, 1), (-1, 1), (-1, -1)])
    moved = np.column_stack([anchors + rng.uniform(-jitter, jitter, (3, 2)), np.ones(3)])
    backwards = np.linalg.lstsq(moved, anchors)[0].T
    shifts = ndimage.gaussian_filter(rng.uniform(-1, 1, (2, side, side)), sigma, truncate=3, axes=(1, 2))
    places = np.indices((side, side)) + strength * shifts

    def warp(plane: np.ndarray) -> np.ndarray:
        plane = ndimage.affine_transform(plane, backwards, order=1, mode="mirror")
        return ndimage.map_coordinates(plane, places, order=1, mode="reflect")

    return np.stack([warp(pixels[..., channel]) for channel in range(3)], axis=-1)


def pixelate(pixels: np.ndarray, rng: Generator, factor: float) -> np.ndarray:
    """Shrinks the image by `factor` and enlarges it again in blocks."""
    picture = Image.fromarray(to_bytes(pixels))
    small = picture.resize((max(int(factor * len(pixels)), 1),) * 2, Image.Resampling.BOX)
    return np.asarray(small.resize(picture.size, Image.Resampling.BOX)) / 255


def jpeg(pixels: np.ndarray, rng: Generator, quality: int) -> np.ndarray:
    return through_jpeg(to_bytes(pixels), quality) / 255
