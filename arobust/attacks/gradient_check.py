"""Measures whether a model's loss really moves as its gradient predicts, across the ball around one image.

Gradient attacks rely on that. It fails where the gradient is false (as behind rounding or a `stop_gradient`), and
where it holds only very close to the point (as with steep activations). Either makes a model look robust.
So does a true gradient that is blind to some pixels (see `dead_zones.py`), which is measured too.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from arobust.attacks import dead_zones, losses, noise
from arobust.attacks.apgd import Visit
from arobust.attacks.base import Attack, Feedback, Trial
from arobust.attacks.threats import Image, Threat

RANDOM_MOVES = 7
GRADIENT_MOVES = 5
LAST_MOVE = 1 + RANDOM_MOVES + GRADIENT_MOVES  # the step that it ends at, after one from the image to a random point
# A change in the loss of less than this share of the two logits may be float32 rounding.
RESOLUTION = 1e-4

# One value for the moves between random points, and one for the moves up the gradient and back.
ByMove = Float[Array, "2"]


class GradientCheckState(NamedTuple):
    """Holds the current and previous points, and running totals for each of the two kinds of move."""

    point: Image
    step: jax.Array
    previous: Visit
    unexplained: ByMove  # how far the loss's change was from the predicted one
    change: ByMove  # the largest of the real change and those that the two ends predicted
    rounding: ByMove  # how much change would prove nothing
    blind: jax.Array  # by pixel value, whether the gradient at the image is zero
    hidden: jax.Array  # the largest share of a shifted copy's gradient that lay on those pixels


class GradientCheck(Attack):
    """Visits distant points in the ball, and compares each change in (target - label logit) with its prediction.

    The prediction is the mean of the gradients at the two ends, times the move, which is exact for a quadratic loss.
    The first moves go between random points, and expose any part of the model that passes no gradient. The others go
    up the gradient and back to a random point, and show whether the gradient holds over the distance of an attack.

    If the gradient at the image has zeros, it then looks at brighter and darker copies. A dead zone's pixels get a
    gradient there. Those that a crop, a stride or max-pooling leaves out do not.
    """

    def init(self, trial: Trial) -> GradientCheckState:
        image, zero, zeros = trial.image, jnp.float32(0), jnp.zeros(2, jnp.float32)
        nowhere = Visit(image, zero, jnp.zeros_like(image))
        return GradientCheckState(image, jnp.int32(0), nowhere, zeros, zeros, zeros, jnp.ones(image.shape, bool), zero)

    def loss(self, logits: losses.Logits, trial: Trial) -> jax.Array:
        return losses.lead(logits, trial.label, trial.target)

    def update(self, state: GradientCheckState, trial: Trial, feedback: Feedback) -> GradientCheckState:
        before, here = state.previous, Visit(state.point, feedback.loss, feedback.gradient)
        real = here.loss - before.loss
        predicted = jnp.stack([(end.gradient * (here.point - before.point)).sum() for end in (before, here)])
        magnitude = jnp.abs(losses.pick(feedback.logits, trial.label)) + jnp.abs(here.loss)
        move, is_copy = state.step - 1, state.step > LAST_MOVE
        is_kind = (move > 0) & ~is_copy & jnp.stack([move <= RANDOM_MOVES, move > RANDOM_MOVES])
        slopes = jnp.abs(here.gradient)
        hidden = jnp.where(is_copy, jnp.where(state.blind, slopes, 0).sum() / slopes.sum(), 0)

        climbs = (move >= RANDOM_MOVES) & ((move - RANDOM_MOVES) % 2 == 0)
        origin = jnp.where(climbs, here.point, trial.image)
        direction = jnp.where(climbs, here.gradient, noise.uniform(trial.key, state.step, origin.shape))
        stride = self.threat.ascent(direction, origin, self.threat.eps)
        copy = dead_zones.shifted(trial.image, self.threat.eps, state.step - LAST_MOVE)
        return GradientCheckState(
            point=jnp.where(state.step < LAST_MOVE, self.threat.project(origin + stride, trial.image), copy),
            step=state.step + 1,
            previous=here,
            unexplained=state.unexplained + jnp.where(is_kind, jnp.abs(real - predicted.mean()), 0),
            change=state.change + jnp.where(is_kind, jnp.maximum(jnp.abs(real), jnp.abs(predicted).max()), 0),
            rounding=state.rounding + jnp.where(is_kind, RESOLUTION * magnitude, 0),
            blind=jnp.where(state.step == 0, slopes == 0, state.blind),
            hidden=jnp.fmax(state.hidden, hidden),
        )

    def is_last(self, state: GradientCheckState) -> jax.Array:
        return state.step >= jnp.where(state.blind.any(), self.steps, LAST_MOVE)

    def _findings(self, state: GradientCheckState) -> dict[str, jax.Array]:
        """An error is the share of the loss's change that the gradient did not explain, or NaN if the loss was flat.

        It is near 0 for a true gradient, near 1 for an unrelated or vanishing one, and near 2 for a reversed one.
        """
        errors = jnp.where(state.change > state.rounding, state.unexplained / state.change, jnp.nan)
        return {"gradient_errors": errors, "hidden_share": state.hidden}


def gradient_check(threat: Threat) -> GradientCheck:
    """Returns the check with its full number of moves. Its trials need a target class."""
    return GradientCheck(threat, LAST_MOVE + dead_zones.SHIFTS)
