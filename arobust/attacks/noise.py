"""Draws noise by hashing, since each draw from `jax.random` adds about a second to compiling an attack on a CPU."""

import math
from typing import Any

import jax
import jax.numpy as jnp


def uniform(key: jax.Array, draw: Any, shape: tuple[int, ...] = ()) -> jax.Array:
    """Returns uniform numbers from -1 to 1. Each key and each integer `draw` gives others."""
    first, second = jax.random.key_data(key)[:2]
    places = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    bits = _mix(_mix(places + first) ^ _mix(jnp.uint32(draw) + second))
    return bits.astype(jnp.float32) / 2.0**31 - 1


def _mix(bits: jax.Array) -> jax.Array:
    """Applies MurmurHash3's finaliser, after which each of the 32 bits depends on all of them."""
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)
