"""Computes 3x3 convolutions of stride 1 on CPU in up to four times fewer multiplications, by Winograd's method.

Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks" (2016). Tiles of the map and the kernel are
evaluated as polynomials at a few points, multiplied there, and interpolated back. Each step is a matrix product.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from arobust.kernels.geometry import Geometry

# The evaluation points for each side of a tile; the point at infinity is always added. They give several times less
# rounding error than the usual 1 and 2.
_POINTS = {2: (0, 1, -1), 4: (0, 5 / 8, -5 / 8, 3 / 2, -3 / 2)}
# With fewer input times output channels, moving the tiles about costs more than the multiplications that it saves.
_LEAST_CHANNEL_PAIRS = 128 * 128


def pays(kernel: jax.Array, geometry: Geometry) -> bool:
    """Returns whether Winograd's method applies to this convolution and is faster than XLA's.

    The answer ignores the batch size, so that an image's rounding errors do not depend on it.
    """
    applies = kernel.shape[:2] == (3, 3) and geometry == Geometry(((1, 1), (1, 1)))
    return applies and kernel.shape[2] * kernel.shape[3] >= _LEAST_CHANNEL_PAIRS


@functools.cache
def _transforms(tile: int) -> list[np.ndarray]:
    """Returns the matrices that transform an input tile, the kernel and an output tile, over both axes at once."""

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(_POINTS[tile], terms, increasing=True), np.eye(terms)[-1]])

    along_one_axis = np.linalg.inv(evaluation(tile + 2)).T, evaluation(3), evaluation(tile).T
    return [np.kron(matrix, matrix).astype(np.float32) for matrix in along_one_axis]


def convolve(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Convolves NHWC `x` with a 3x3 HWIO kernel, at stride 1 and with one pixel of padding."""
    batch, height, width, channels = x.shape
    tile = 2 if min(height, width) <= 2 else 4
    into, of_kernel, back = _transforms(tile)
    # The kernel is constant during an attack, so XLA moves its transform out of the attack's loop.
    transformed = jnp.matmul(of_kernel, kernel.reshape(9, -1)).reshape(-1, *kernel.shape[2:])
    rows, columns = -(-height // tile), -(-width // tile)
    x = jnp.pad(x, [(0, 0), (1, 1 + -height % tile), (1, 1 + -width % tile), (0, 0)])
    reach = (rows - 1) * tile + 1, (columns - 1) * tile + 1
    tiles = jnp.stack(
        [
            lax.slice(x, (0, top, left, 0), (batch, top + reach[0], left + reach[1], channels), (1, tile, tile, 1))
            for top in range(tile + 2)
            for left in range(tile + 2)
        ]
    )
    products = jnp.matmul(into, tiles.reshape(len(tiles), -1)).reshape(len(tiles), -1, channels) @ transformed
    y = jnp.matmul(back, products.reshape(len(tiles), -1)).reshape(tile, tile, batch, rows, columns, -1)
    return y.transpose(2, 3, 0, 4, 1, 5).reshape(batch, rows * tile, columns * tile, -1)[:, :height, :width]
