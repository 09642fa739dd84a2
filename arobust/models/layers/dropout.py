"""Layers that drop values in training. At rate 0 they hold no random state."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx


class Dropout(nnx.Dropout):
    def __init__(self, rate: float, *, rngs: nnx.Rngs) -> None:
        super().__init__(rate, rngs=rngs if rate else None)


class DropPath(Dropout):
    """Stochastic depth (Huang et al., 2016): drops a residual branch for whole examples."""

    def __call__(self, x: jax.Array) -> jax.Array:  # type: ignore[override]
        return x * super().__call__(jnp.ones((len(x),) + (1,) * (x.ndim - 1), x.dtype))


def rising_rates(last: float, blocks: int) -> Iterator[float]:
    """A drop-path rate for each block, from 0 in the first."""
    return iter(np.linspace(0, last, blocks).tolist())
