"""Multiplies matrices in the way that is fastest for their dtype on each platform.

A CPU is fast in bfloat16 only if a product's result is float32. But such a result has a float32 gradient, and a GPU
then computes the whole backward product in float32, at half the rate. Accelerators accumulate in float32 anyway.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax


def matmul(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Multiplies the last axis of `x` by `kernel`, accumulating in float32."""
    product = contract("ri,io->ro", x.reshape(-1, x.shape[-1]), kernel)
    return product.astype(x.dtype).reshape(*x.shape[:-1], kernel.shape[-1])


@partial(jax.jit, static_argnames=("subscripts", "unrounded"), inline=True)
def contract(subscripts: str, left: jax.Array, right: jax.Array, *, unrounded: bool = False) -> jax.Array:
    """Returns the `einsum` of two arrays of one dtype, as float32.

    An accelerator rounds the result to that dtype on the way, unless it is asked for `unrounded`.
    """
    if left.dtype == jnp.float32:
        return _wide(subscripts, left, right)
    elsewhere = _wide_with_narrow_gradient if unrounded else _narrow
    return lax.platform_dependent(left, right, cpu=partial(_wide, subscripts), default=partial(elsewhere, subscripts))


def _wide(subscripts: str, left: jax.Array, right: jax.Array) -> jax.Array:
    return jnp.einsum(subscripts, left, right, preferred_element_type=jnp.float32)


def _narrow(subscripts: str, left: jax.Array, right: jax.Array) -> jax.Array:
    return jnp.einsum(subscripts, left, right).astype(jnp.float32)


_wide_with_narrow_gradient = jax.custom_jvp(_wide, nondiff_argnums=(0,))
_wide_with_narrow_gradient.defjvp(
    lambda subscripts, arrays, changes: (
        _wide(subscripts, *arrays),
        _narrow(subscripts, changes[0], arrays[1]) + _narrow(subscripts, arrays[0], changes[1]),
    )
)
