"""Implements the noise corruptions, which draw a value for each channel of each pixel."""

import numpy as np
from numpy.random import Generator


def gaussian(pixels: np.ndarray, rng: Generator, sigma: float) -> np.ndarray:
    return pixels + rng.normal(0, sigma, pixels.shape)


def shot(pixels: np.ndarray, rng: Generator, photons: float) -> np.ndarray:
    return rng.poisson(photons * pixels) / photons


def impulse(pixels: np.ndarray, rng: Generator, share: float) -> np.ndarray:
    chances = rng.random(pixels.shape)
    return np.where(chances < share, chances < share / 2, pixels)
