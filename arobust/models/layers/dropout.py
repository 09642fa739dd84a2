"""Defines the layers that drop values at random in training."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx


class Dropout(nnx.Dropout):
    """Extends Flax's dropout so that it holds no random state at rate 0."""

    def __init__(self, rate: float, *, rngs: nnx.Rngs) -> None:
        super().__init__(rate, rngs=rngs if rate else None)


class DropPath(Dropout):
    """Drops a residual branch for whole examples, which is stochastic depth (Huang et al., 2016)."""

    def __call__(self, x: jax.Array) -> jax.Array:  # type: ignore[override]
        return x * super().__call__(jnp.ones((len(x),) + (1,) * (x.ndim - 1), x.dtype))


def rising_rates(last: float, blocks: int) -> Iterator[float]:
    """Yields a `DropPath` rate for each block, rising linearly from 0 to `last`."""
    return iter(np.linspace(0, last, blocks).tolist())
