"""Measures whether a model's loss really moves as its gradient predicts, across the ball around one image.

Gradient attacks rely on that. It fails where the gradient is false (as behind rounding or a `stop_gradient`), and
where it holds only very close to the point (as with steep activations). Either makes a model look robust.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from arobust.attacks import losses
from arobust.attacks.apgd import Visit
from arobust.attacks.base import Attack, Feedback, Trial
from arobust.attacks.threats import Image, ThreatModel

RANDOM_MOVES = 7
GRADIENT_MOVES = 5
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


class GradientCheck(Attack):
    """Visits distant points in the ball, and compares each change in (target - label logit) with its prediction.

    The prediction is the mean of the gradients at the two ends, times the move, which is exact for a quadratic loss.
    The first moves go between random points, and expose any part of the model that passes no gradient. The others go
    up the gradient and back to a random point, and show whether the gradient holds over the distance of an attack.
    """

    def init(self, trial: Trial) -> GradientCheckState:
        point, zeros = self._random_point(trial, jnp.int32(0)), jnp.zeros(2, jnp.float32)
        nowhere = Visit(point, jnp.float32(0), jnp.zeros_like(point))
        return GradientCheckState(point, jnp.int32(0), nowhere, zeros, zeros, zeros)

    def loss(self, logits: losses.Logits, trial: Trial) -> jax.Array:
        return losses.lead(logits, trial.label, trial.target)

    def update(self, state: GradientCheckState, trial: Trial, feedback: Feedback) -> GradientCheckState:
        before, here = state.previous, Visit(state.point, feedback.loss, feedback.gradient)
        real = here.loss - before.loss
        predicted = jnp.stack([(end.gradient * (here.point - before.point)).sum() for end in (before, here)])
        magnitude = jnp.abs(losses.pick(feedback.logits, trial.label)) + jnp.abs(here.loss)
        is_kind = (state.step > 0) & jnp.stack([state.step <= RANDOM_MOVES, state.step > RANDOM_MOVES])

        climbs = (state.step >= RANDOM_MOVES) & ((state.step - RANDOM_MOVES) % 2 == 0)
        origin = jnp.where(climbs, here.point, trial.image)
        direction = jnp.where(climbs, here.gradient, self._noise(trial, state.step + 1))
        return GradientCheckState(
            point=self._stride(origin, direction, trial),
            step=state.step + 1,
            previous=here,
            unexplained=state.unexplained + jnp.where(is_kind, jnp.abs(real - predicted.mean()), 0),
            change=state.change + jnp.where(is_kind, jnp.maximum(jnp.abs(real), jnp.abs(predicted).max()), 0),
            rounding=state.rounding + jnp.where(is_kind, RESOLUTION * magnitude, 0),
        )

    def errors(self, state: GradientCheckState) -> ByMove:
        """Returns the share of the loss's change that the gradient did not explain, or NaN if the loss was flat.

        It is near 0 for a true gradient, near 1 for an unrelated or vanishing one, and near 2 for a reversed one.
        """
        return jnp.where(state.change > state.rounding, state.unexplained / state.change, jnp.nan)

    def _noise(self, trial: Trial, step: jax.Array) -> Image:
        return jax.random.uniform(jax.random.fold_in(trial.key, step), trial.image.shape, jnp.float32, -1, 1)

    def _random_point(self, trial: Trial, step: jax.Array) -> Image:
        return self._stride(trial.image, self._noise(trial, step), trial)

    def _stride(self, origin: Image, direction: Image, trial: Trial) -> Image:
        """Returns the feasible point that a step as long as the radius leads to."""
        return self.threat.project(origin + self.threat.ascent(direction, origin, self.threat.eps), trial.image)


def gradient_check(threat: ThreatModel) -> GradientCheck:
    """Returns the check with its full number of moves. Its trials need a target class."""
    return GradientCheck(threat, RANDOM_MOVES + GRADIENT_MOVES)
