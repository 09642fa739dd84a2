"""Pooling over maps."""

import jax


def global_average(x: jax.Array) -> jax.Array:
    """The mean over all positions of a map or all tokens of a sequence."""
    return x.mean(axis=tuple(range(1, x.ndim - 1)))
