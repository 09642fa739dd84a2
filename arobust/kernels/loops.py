"""Prepares a classifier for an attack's loop, which calls it many times with the same weights."""

from collections.abc import Callable
from functools import partial

import jax
from jax.sharding import Mesh

from arobust.kernels.hoisting import hoisted
from arobust.kernels.substitution import with_fast_convolutions
from arobust.runtime import devices

Function = Callable[[jax.Array], jax.Array]


def for_attack(classifier: Function, images: jax.Array, mesh: Mesh | None) -> Function:
    """Returns what computes `classifier` fastest on these images. `mesh` is None where the platform is unknown."""
    fast = partial(with_fast_convolutions, classifier)
    # On a CPU, XLA hoists by itself, and a batch norm costs no more than the bias that folding would leave.
    return fast if mesh is not None and devices.is_cpu(mesh) else hoisted(fast, images)
