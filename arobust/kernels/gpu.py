"""Steers XLA's compiler for NVIDIA's GPUs, where a small step's time goes on launching kernels.

Nothing here changes a value beyond rounding.
"""

from collections import Counter

import jax
import jax.numpy as jnp
from jax import lax

_SMALL = 2**14  # An array of at most this many values takes less time to update than its kernel takes to launch.


@jax.jit
def fence(x: jax.Array) -> jax.Array:
    """Returns `x`, and stops XLA on a GPU from fusing operations across this point, forwards or backwards."""
    return lax.platform_dependent(x, cuda=lax.optimization_barrier, default=lambda x: x)


@jax.jit
def fence_gradient(x: jax.Array) -> jax.Array:
    """Returns `x`, and puts a `fence` at this point of the backward pass alone."""
    return _identity(x)


_identity = jax.custom_jvp(lambda x: x)
_identity.defjvps(lambda change, *_: fence(change))


def arrange_for_update(gradients: dict[str, jax.Array]) -> tuple[dict[str, jax.Array], jax.Array]:
    """Returns the same gradients, in a form for which an optimizer takes few kernels, and their Euclidean norm."""
    # XLA copies any weight that its update might overwrite while the backward pass still reads it.
    gradients = lax.optimization_barrier(gradients)
    # It merges the updates of arrays of one shape only if they have an operand in common, so they are given one.
    shapes = Counter((each.shape, each.dtype) for each in gradients.values() if each.size <= _SMALL)
    ones = {kind: lax.optimization_barrier(jnp.ones(*kind)) for kind, count in shapes.items() if count > 4}
    linked = {name: each * ones.get((each.shape, each.dtype), 1) for name, each in gradients.items()}
    # A large array's rows are summed inside its update. One kernel then sums all that is left.
    squares = [jnp.square(each).sum(-1 if each.size > _SMALL else ()).ravel() for each in gradients.values()]
    return linked, jnp.sqrt(lax.optimization_barrier(jnp.concatenate(squares)).sum())
