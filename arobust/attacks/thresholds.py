"""Finds exact thresholds by bisection, since sorting is slow on every backend."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def least_float(holds: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """Returns the least float32 >= 0 for which `holds` is true, or infinity if there is none.

    `holds` must also be true for every larger value. Non-negative floats are ordered as their bit patterns are, so
    31 halvings find the exact float.
    """

    def halve(_: jax.Array, bounds: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        low, high = bounds
        middle = low + (high - low) // 2
        enough = holds(lax.bitcast_convert_type(middle, jnp.float32))
        return jnp.where(enough, low, jnp.minimum(middle + 1, high)), jnp.where(enough, middle, high)

    infinity = lax.bitcast_convert_type(jnp.float32(jnp.inf), jnp.int32)

    def search(unroll: bool) -> jax.Array:
        return lax.fori_loop(0, 31, halve, (jnp.int32(0), infinity), unroll=unroll)[1]

    # The host launches each turn of a loop on a GPU, but straight code all at once.
    bits = lax.platform_dependent(cpu=lambda: search(False), default=lambda: search(True))
    return lax.bitcast_convert_type(bits, jnp.float32)


def kth_largest(magnitudes: jax.Array, k: jax.Array) -> jax.Array:
    """Returns the k-th largest of these non-negative values, counting from 1, or 0 if fewer than k are positive."""
    return least_float(lambda threshold: jnp.where(magnitudes > threshold, jnp.float32(1), 0).sum() < k)


def largest(magnitudes: jax.Array, k: Any) -> jax.Array:
    """Returns a mask of the k largest of these non-negative values. It never has more, and leaves out zeros."""
    # Places differ in their last bits, which decides between equal values.
    places = jnp.arange(magnitudes.size, dtype=jnp.float32).reshape(magnitudes.shape)
    magnitudes *= 1 + places % 4096 * 2.0**-22
    return magnitudes > kth_largest(magnitudes, jnp.floor(k) + 1)
