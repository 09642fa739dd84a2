"""Implements the blur corruptions. Each takes square HWC pixels in [0, 1], a random generator and its parameters."""

import math

import numpy as np
from numpy.random import Generator
from scipy import ndimage, signal

from arobust.data.corruptions.digital import to_bytes


def defocus(pixels: np.ndarray, rng: Generator, radius: float, sigma: float) -> np.ndarray:
    """Convolves the image with a disk of `radius` pixels whose edge is smoothed by `sigma`."""
    reach = max(8, int(radius))
    offsets = np.arange(-reach, reach + 1)
    disk = np.add.outer(offsets**2, offsets**2) <= radius**2
    kernel = ndimage.gaussian_filter(disk / disk.sum(), sigma, mode="mirror", radius=2 if radius > 8 else 1)
    padded = np.pad(pixels, [(reach, reach), (reach, reach), (0, 0)], "reflect")
    return signal.fftconvolve(padded, kernel[..., None], "valid", axes=(0, 1))


def glass(pixels: np.ndarray, rng: Generator, sigma: float, reach: int, passes: int) -> np.ndarray:
    """Blurs the image, gives each pixel in turn a random neighbour's value, and blurs it again.

    The benchmark's authors meant to swap the two pixels, but their code copies, and the official files were made with
    it.
    """
    side = len(pixels)
    lines = np.arange(side - reach, reach, -1)
    places = np.tile((side * lines[:, None] + lines).ravel(), passes)
    neighbours = places + rng.integers(-reach, reach, (len(places), 2)) @ (side, 1)
    origins = list(range(side * side))
    for place, neighbour in zip(places.tolist(), neighbours.tolist(), strict=True):
        origins[place] = origins[neighbour]
    shuffled = to_bytes(_soften(pixels, sigma)).reshape(-1, 3)[origins]
    return _soften(shuffled.reshape(pixels.shape) / 255, sigma)


def motion(pixels: np.ndarray, rng: Generator, radius: int, sigma: float) -> np.ndarray:
    """Smears the image in a random direction within 45 degrees of the horizontal."""
    return smear(pixels, radius, sigma, rng.uniform(-45, 45))


def zoom(pixels: np.ndarray, rng: Generator, count: int, step: float) -> np.ndarray:
    """Averages the image with `count` ever larger zooms into its centre."""
    return (pixels + sum(enlarge(pixels, 1 + index * step) for index in range(count))) / (count + 1)


def smear(pixels: np.ndarray, radius: int, sigma: float, degrees: float) -> np.ndarray:
    """Replaces each pixel by a weighted mean along a ray from it, as ImageMagick's motion blur does."""
    taps, reach, side = np.arange(2 * radius + 1), 2 * radius, len(pixels)
    weights = np.exp(-(taps**2) / (2 * sigma**2))
    rows, columns = (np.ceil(taps * part(math.radians(degrees)) - 0.5).astype(int) for part in (math.sin, math.cos))
    padded, total = np.pad(pixels, [(reach, reach), (reach, reach), (0, 0)], "edge"), np.zeros_like(pixels)
    for weight, top, left in zip(weights / weights.sum(), reach + rows, reach + columns, strict=True):
        total += weight * padded[top : top + side, left : left + side]
    return total


def enlarge(pixels: np.ndarray, factor: float) -> np.ndarray:
    """Zooms bilinearly into the centre, one axis at a time, which is several times faster than `ndimage.zoom`."""
    side = len(pixels)
    part = math.ceil(side / factor)
    grown = round(part * factor)
    places = (side - part) // 2 + np.linspace(0, part - 1, grown)[(grown - side) // 2 :][:side]
    below = places.astype(int)
    above, share = np.minimum(below + 1, side - 1), (places - below)[:, None, None]
    for _ in range(2):
        pixels = ((1 - share) * pixels[below] + share * pixels[above]).swapaxes(0, 1)
    return pixels


def _soften(pixels: np.ndarray, sigma: float) -> np.ndarray:
    return ndimage.gaussian_filter(pixels, sigma, mode="nearest", axes=(0, 1))
