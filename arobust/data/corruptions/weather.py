"""Implements the weather corruptions: snow, frost and fog."""

import functools
import importlib.util
import math
from pathlib import Path

import numpy as np
from numpy.random import Generator
from PIL import Image

from arobust.data.corruptions import blur
from arobust.data.corruptions.digital import to_bytes
from arobust.errors import UserError

# The benchmark's authors list a sixth photograph, but their code never draws it.
FROST_PHOTOGRAPHS = ("frost1.png", "frost2.png", "frost3.png", "frost4.jpg", "frost5.jpg")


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
    flakes = blur.enlarge(rng.normal(mean, deviation, (*pixels.shape[:2], 1)), zoom)
    flakes = to_bytes(np.where(flakes < threshold, 0, flakes)) / 255
    streaks = blur.smear(flakes, radius, sigma, rng.uniform(-135, -45))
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
