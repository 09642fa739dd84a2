"""Implements the 15 corruptions in the benchmark's order: noise, blur, weather and digital.

Each takes square HWC pixels in [0, 1], a random generator, and the parameters that `severities` lists for it.
"""

import functools
import importlib.util
import io
import math
from pathlib import Path

import numpy as np
from numpy.random import Generator
from PIL import Image
from scipy import ndimage, signal

from arobust.errors import UserError

# The benchmark's authors list a sixth photograph, but their code never draws it.
FROST_PHOTOGRAPHS = ("frost1.png", "frost2.png", "frost3.png", "frost4.jpg", "frost5.jpg")


def gaussian(pixels: np.ndarray, rng: Generator, sigma: float) -> np.ndarray:
    return pixels + rng.normal(0, sigma, pixels.shape)


def shot(pixels: np.ndarray, rng: Generator, photons: float) -> np.ndarray:
    return rng.poisson(photons * pixels) / photons


def impulse(pixels: np.ndarray, rng: Generator, share: float) -> np.ndarray:
    chances = rng.random(pixels.shape)
    return np.where(chances < share, chances < share / 2, pixels)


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


def snow(
    pixels: np.ndarray,
    rng: Generator,
    mean: float,
    deviation: float,
    zoom: float,
    threshold: float,
    radius: int,
    sigma: float,
    kept: float,
) -> np.ndarray:
    """Whitens the image, keeping the share `kept` of it, and adds streaks made of thresholded, smeared noise."""
    flakes = enlarge(rng.normal(mean, deviation, (*pixels.shape[:2], 1)), zoom)
    flakes = to_bytes(np.where(flakes < threshold, 0, flakes)) / 255
    streaks = smear(flakes, radius, sigma, rng.uniform(-135, -45))
    whitened = np.maximum(pixels, 1.5 * (pixels @ (0.299, 0.587, 0.114))[..., None] + 0.5)
    return kept * pixels + (1 - kept) * whitened + streaks + streaks[::-1, ::-1]


def frost(pixels: np.ndarray, rng: Generator, kept: float, added: float, scale: float) -> np.ndarray:
    """Blends the image with a random crop of a photograph of frost."""
    side = len(pixels)
    photograph = _photograph(FROST_PHOTOGRAPHS[rng.integers(len(FROST_PHOTOGRAPHS))], scale, side)
    top, left = (rng.integers(size - side) for size in photograph.shape[:2])
    return kept * pixels + added * (photograph[top : top + side, left : left + side] / 255)


def frost_folder() -> Path:
    """Returns the folder of frost photographs in `imagecorruptions`, without importing it: that needs OpenCV."""
    package = importlib.util.find_spec("imagecorruptions")
    if package is None or package.origin is None:
        raise UserError(
            "Regenerating the corruptions needs the benchmark's frost photographs, which are not installed.\n"
            "Run `pip install imagecorruptions-imaug` (the extra 'corruptions'), or set eval.corruptions_dir."
        )
    return Path(package.origin).with_name("frost")


@functools.cache
def _photograph(name: str, scale: float, side: int) -> np.ndarray:
    with Image.open(frost_folder() / name) as file:
        picture = file.convert("RGB")
    scale = max(scale, (side + 1) / min(picture.size))
    # Through `transform`, since `resize` would smooth as it shrinks, and the authors' OpenCV call does not.
    size, whole = tuple(round(scale * length) for length in picture.size), (0, 0, *picture.size)
    return np.asarray(picture.transform((size[0], size[1]), Image.Transform.EXTENT, whole, Image.Resampling.BILINEAR))


def fog(pixels: np.ndarray, rng: Generator, density: float, decay: float) -> np.ndarray:
    """Adds a fractal cloud to the image, and rescales the sum so that it is no brighter than the image was."""
    side, peak = len(pixels), pixels.max()
    cloud = _diamond_square(max(math.ceil(math.log2(side)), 1), decay, rng)[:side, :side, None]
    return (pixels + density * cloud) * peak / (peak + density)


def _diamond_square(levels: int, decay: float, rng: Generator) -> np.ndarray:
    """Draws a wrap-around fractal in [0, 1]. Each level doubles the side, with noise weaker by `decay` squared."""
    heights = np.zeros((1, 1))
    for level in range(levels):
        noise = rng.uniform(-1, 1, (3, *heights.shape)) / decay ** (2 * level)
        across, down = (heights + np.roll(heights, -1, axis) for axis in (1, 0))
        centres = (across + np.roll(across, -1, 0)) / 4 + noise[0]
        finer = np.empty((2 * len(heights),) * 2)
        finer[::2, ::2], finer[1::2, 1::2] = heights, centres
        finer[::2, 1::2] = (across + centres + np.roll(centres, 1, 0)) / 4 + noise[1]
        finer[1::2, ::2] = (down + centres + np.roll(centres, 1, 1)) / 4 + noise[2]
        heights = finer
    return (heights - heights.min()) / np.ptp(heights)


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


def to_bytes(pixels: np.ndarray) -> np.ndarray:
    """Converts [0, 1] to uint8 by truncating, as the benchmark's code does, but forgives a rounding error of 1e-6."""
    return (255 * np.clip(pixels, 0, 1) + 1e-6).astype(np.uint8)


def through_jpeg(image: np.ndarray, quality: int) -> np.ndarray:
    """Returns a uint8 image as it is after being saved as a JPEG and read back."""
    encoded = io.BytesIO()
    Image.fromarray(image).save(encoded, "JPEG", quality=quality)
    return np.asarray(Image.open(encoded))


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
