"""Implements a PGD whose steps start long and noisy, and shrink along a cosine.

In L1 it takes dense steps and leaves the choice of pixels to the exact projection. APGD moves only the pixels with the
largest gradients, even those that the box holds back, and so needs more steps for the same loss.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from arobust.attacks import losses, noise
from arobust.attacks.base import Attack, Feedback, Trial
from arobust.attacks.threats import L1, Image, Linf, NormBall

FIRST_STEP, LAST_STEP = 3.0, 0.15  # in radii; in L1, the steepest pixel's move as a share of the most that it can move
MOMENTUM = 0.4
NOISE_PER_STEP = 0.005  # how far the start may lie from the image, in each pixel value
# As in APGD, the L1 ball starts wider. Each trial draws by how many times, since no one factor suits every model.
WIDENING = (2.5, 10.0)
NARROWED_AT = 0.6  # the share of the steps after which the ball has its own size


class AnnealedState(NamedTuple):
    point: Image
    step: jax.Array
    velocity: Image


class AnnealedPgd(Attack):
    """Maximises the target's lead over the label, or the log-odds if the target is the label."""

    def init(self, trial: Trial) -> Any:
        # Only a long trial has time to recover from a noisy start, which shows it pixels that are flat near the image.
        size = jnp.minimum(self.threat.eps, 1) * NOISE_PER_STEP * jnp.float32(self.steps)
        point = jnp.clip(trial.image + size * noise.uniform(trial.key, 0, trial.image.shape), 0, 1)
        return AnnealedState(point, jnp.int32(0), jnp.zeros_like(trial.image))

    def loss(self, logits: losses.Logits, trial: Trial) -> jax.Array:
        return losses.lead_or_log_odds(logits, trial.label, trial.target)

    def update(self, state: Any, trial: Trial, feedback: Feedback) -> Any:
        state, ball = self._climb(state, trial, feedback.gradient, trial.image > 0, trial.image < 1)
        return state._replace(point=ball.project(state.point, trial.image))

    def _climb(
        self, state: AnnealedState, trial: Trial, gradient: Image, can_fall: jax.Array, can_rise: jax.Array
    ) -> tuple[AnnealedState, NormBall]:
        """Returns the state after one step, and the ball onto which its point has yet to be projected."""
        ball, time = self.threat, state.step / jnp.float32(self.steps)
        # A pixel that is held at a wall must not set the length of the others' steps.
        free = jnp.where(jnp.where(gradient > 0, can_rise, can_fall), gradient, 0)
        if isinstance(ball, L1):
            peak = jnp.abs(free).max()
            direction = jnp.minimum(ball.eps, 1) * gradient / jnp.where(peak > 0, peak, jnp.inf)
            least, most = WIDENING
            widening = least * (most / least) ** ((1 + noise.uniform(trial.key, 0)) / 2)
            to_go = 1 - (state.step + 1) / jnp.float32(NARROWED_AT * self.steps)
            ball = L1(ball.eps * (1 + (widening - 1) * jnp.maximum(to_go, 0)))
        elif isinstance(ball, Linf):
            direction = ball.eps * jnp.sign(gradient)
        else:
            length = ball.norm(free)
            direction = ball.eps * gradient / jnp.where(length > 0, length, jnp.inf)
        velocity = MOMENTUM * state.velocity + (1 - MOMENTUM) * direction
        jitter = 1 + (1 - time) * noise.uniform(trial.key, state.step + 1, gradient.shape)
        size = LAST_STEP + (FIRST_STEP - LAST_STEP) * (1 + jnp.cos(jnp.pi * time)) / 2
        return AnnealedState(state.point + size * jitter * velocity, state.step + 1, velocity), ball
