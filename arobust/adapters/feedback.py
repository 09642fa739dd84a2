"""Defines what a model answers to an attack's query, and computes that answer for a JAX function."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

# Takes a batch of logits, and returns each example's loss.
Loss = Callable[[jax.Array], jax.Array]


class Feedback(NamedTuple):
    """Holds the model's answer at the point that the attack asked for."""

    logits: Any  # the model's output there
    loss: Any  # the attack's loss of those logits
    gradient: Any  # the loss's gradient with respect to the point, or None if the query did not ask for it


def query(function: Callable[[jax.Array], jax.Array], loss: Loss, points: Any, with_gradient: bool = True) -> Feedback:
    """Runs `function` on a batch of points, and returns each one's logits, loss and, if asked for, gradient."""

    def total(points: jax.Array) -> tuple[jax.Array, Feedback]:
        logits = function(points).astype(jnp.float32)
        losses = loss(logits)
        # A sum, not a mean, so that an example's gradient does not depend on the batch size.
        return losses.sum(), Feedback(logits, losses, None)

    if not with_gradient:
        return total(points)[1]
    gradient, feedback = jax.grad(total, has_aux=True)(points)
    return feedback._replace(gradient=gradient)
