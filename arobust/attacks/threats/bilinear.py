"""Reads an image between its pixels, with black all around it: in JAX for attacks, and in SciPy for `verify`."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

from arobust.attacks.threats.base import Image


def sample(image: Image, rows: jax.Array, columns: jax.Array) -> jax.Array:
    """Returns the colours at these positions."""
    (height, width, channels), top, left = image.shape, jnp.floor(rows), jnp.floor(columns)
    pixels, total = jnp.reshape(image, (-1, channels)), jnp.float32(0)
    # Not 1 - |distance|, whose gradient at a whole pixel would have the wrong sign for its neighbour.
    by_row = (top, top + 1 - rows), (top + 1, rows - top)
    by_column = (left, left + 1 - columns), (left + 1, columns - left)
    for (row, row_weight), (column, column_weight) in itertools.product(by_row, by_column):
        is_inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
        colours = jnp.take(pixels, (row * width + column).astype(jnp.int32), axis=0, mode="clip")
        total += jnp.where(is_inside, row_weight * column_weight, 0)[..., None] * colours
    return total


def sample_with_scipy(image: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    from scipy import ndimage  # slow to import, and only `verify` needs it

    planes = np.moveaxis(image, -1, 0)
    return np.dstack([ndimage.map_coordinates(each, [rows, columns], order=1, mode="grid-constant") for each in planes])
