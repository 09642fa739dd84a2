"""Searches for the nearest adversarial image. Each trial has a radius of its own, which shrinks while it succeeds.

The idea is that of Pintor et al., "Fast Minimum-norm Adversarial Attacks through Adaptive Norm Constraints" (2021).
A gradient attack here reports, as its best loss, minus the distance at which it puts its target.
"""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from arobust.attacks import losses, noise
from arobust.attacks.base import Attack, Feedback, Trial
from arobust.attacks.random_search import random_search
from arobust.attacks.sparse import Sparsest
from arobust.attacks.threats import CONVEX_BALLS, L0, L1, Image, Linf, Threat
from arobust.attacks.threats.base import nonzero

FIRST_STEP, LAST_STEP = 2.0, 0.01  # in radii
L1_MOMENTUM = 0.5
STEPS_FOR_FULL_NOISE = 40  # Noise finds better optima, but a short trial has no time to recover from it.
# The radius aims this far past the boundary: as a share of the logits, and as a share of itself.
CLEAR_LEAD, CLEAR_RADIUS = 3e-5, 1e-4
HALVINGS = 16
FIRST_SHRINKING, LAST_SHRINKING = 0.8, 0.97


class NearestState(NamedTuple):
    point: Image
    step: jax.Array
    radius: jax.Array
    velocity: Image
    gradient: Image | None  # a running mean, for a trial with a required class
    estimate: jax.Array  # the least distance at which the target has won, or seemed about to


class Nearest(Attack):
    """Climbs the target's lead with shrinking, noisy steps, while Newton's method keeps the radius at the boundary."""

    norms: ClassVar = CONVEX_BALLS

    def init(self, trial: Trial) -> NearestState:
        zero, blank = jnp.float32(0), jnp.zeros_like(trial.image)
        return NearestState(
            trial.image, jnp.int32(0), zero, blank, None if trial.required is None else blank, zero + jnp.inf
        )

    def loss(self, logits: losses.Logits, trial: Trial) -> jax.Array:
        return losses.lead(logits, trial.label, trial.target)

    def update(self, state: NearestState, trial: Trial, feedback: Feedback) -> NearestState:
        image, ball, is_first = trial.image, self.threat, state.step == 0
        gradient = feedback.gradient
        if trial.required is not None:  # The target must pass several classes at once, and each step sees only one.
            memory = jnp.float32(jnp.minimum(state.step, self.steps // 8) + 1)
            gradient = state.gradient + (gradient - state.gradient) / memory
        direction, slope = self._steepest(gradient, state.point, image)
        scale = jnp.where(feedback.logits > losses.RULED_OUT, jnp.abs(feedback.logits), 0).max()
        missing = (CLEAR_LEAD * scale - feedback.loss) / nonzero(slope)
        adjusted = (1 + CLEAR_RADIUS) * state.radius + jnp.clip(missing, -0.3 * state.radius, state.radius)
        radius = jnp.fmin(jnp.where(is_first, missing, adjusted), ball.norm(jnp.maximum(image, 1 - image))).clip(1e-7)
        # The gradient promises too much, in either direction.
        estimate = ball.norm(state.point - image) + missing * jnp.where(missing > 0, 1.5, 0.5)

        time, momentum = state.step / jnp.float32(self.steps), L1_MOMENTUM * isinstance(ball, L1)
        velocity = jnp.where(is_first, direction, momentum * state.velocity + (1 - momentum) * direction)
        size = LAST_STEP + (FIRST_STEP - LAST_STEP) * (1 + jnp.cos(jnp.pi * time)) / 2
        jitter = jnp.minimum(self.steps / jnp.float32(STEPS_FOR_FULL_NOISE), 1) * (1 - time)
        move = radius * size * velocity * (1 + jitter * noise.uniform(trial.key, state.step, image.shape))
        delta = (state.point - image) * jnp.maximum(radius / nonzero(state.radius), 1)
        point = type(ball)(radius).project(image + delta + move, image)
        estimate = jnp.where(state.step <= 1, estimate, jnp.fmin(state.estimate, estimate))
        return NearestState(
            point, state.step + 1, radius, velocity, None if trial.required is None else gradient, estimate
        )

    def _steepest(self, gradient: Image, point: Image, image: Image) -> tuple[Image, jax.Array]:
        """Returns the direction of a step, and how fast the lead rises with the radius."""
        free = jnp.where(jnp.where(gradient > 0, point < 1, point > 0), gradient, 0)
        if isinstance(self.threat, Linf):
            return jnp.sign(gradient), jnp.abs(free).sum()
        # In L1 too the step is dense, and the projection chooses the pixels.
        movable = jnp.where(jnp.where(gradient > 0, image < 1, image > 0), gradient, 0)
        peak = nonzero(jnp.abs(movable).max())  # which keeps the squares from underflowing
        direction = gradient / peak / nonzero(jnp.sqrt(jnp.square(movable / peak).sum()))
        return direction, jnp.abs(free).max() if isinstance(self.threat, L1) else peak * self.threat.norm(free / peak)

    def _findings(self, state: NearestState) -> dict[str, Any]:
        return {"best_loss": -state.estimate}


def nearest(threat: Threat, steps: int) -> Attack:
    """Returns the gradient attack for this norm. Its trials need a target class."""
    return (Sparsest if isinstance(threat, L0) else Nearest)(threat, steps)


class BisectionState(NamedTuple):
    point: Image
    step: jax.Array
    far: Image  # the misclassified image, or the candidate for it
    radius: jax.Array  # of `point`
    interval: jax.Array  # the largest radius that failed and the least that succeeded
    halvings: jax.Array  # 0 until a misclassified image is found


class Bisection(Attack):
    """Looks for any misclassified image, and bisects for the least radius at which its projection is misclassified.

    It tries the partner, black, white, the negative, and then noise of every brightness and contrast.
    """

    queries: ClassVar = (False,)
    _needs_partner: ClassVar = True

    def init(self, trial: Trial) -> BisectionState:
        start = trial.partner
        return BisectionState(start, jnp.int32(0), start, jnp.float32(0), jnp.zeros(2, jnp.float32), jnp.int32(0))

    def loss(self, logits: losses.Logits, trial: Trial) -> jax.Array:
        return losses.margin(logits, trial.label)

    def update(self, state: BisectionState, trial: Trial, feedback: Feedback) -> BisectionState:
        image, step, has_won = trial.image, state.step, feedback.logits.argmax() != trial.label
        size = jnp.where(state.halvings > 0, state.radius, self.threat.norm(state.far - image))
        low, high = jnp.where(has_won, state.interval[0], size * (state.halvings > 0)), state.interval[1]
        interval, is_found = jnp.stack([low, jnp.where(has_won, size, high)]), has_won | (state.halvings > 0)
        contrast, *colour = noise.uniform(trial.key, 2 * step, (1 + image.shape[-1],))
        speckle = (1 + jnp.stack(colour)) / 2 + 3 * contrast * noise.uniform(trial.key, 2 * step + 1, image.shape)
        candidate = jnp.select(
            [step == 0, step == 1, step == 2], [0 * image, 0 * image + 1, 1 - image], speckle.clip(0, 1)
        )
        far, radius = jnp.where(is_found, state.far, candidate), interval.mean()
        point = jnp.where(is_found, type(self.threat)(radius).project(far, image), far)
        return BisectionState(point, step + 1, far, radius, interval, state.halvings + is_found)

    def is_last(self, state: BisectionState) -> jax.Array:
        return (state.step >= self.steps) | (state.halvings >= HALVINGS)


class ShrinkingState(NamedTuple):
    point: Image
    step: jax.Array
    radius: jax.Array
    search: Any


class ShrinkingSearch(Attack):
    """Searches at random within a radius below the nearest success so far, and goes on from each new one."""

    queries: ClassVar = (False,)

    def init(self, trial: Trial) -> ShrinkingState:
        radius = jnp.minimum(FIRST_SHRINKING * trial.nearest, trial.image.size)
        search = self._search(radius).init(trial)
        return ShrinkingState(search.point, search.step, radius, search)

    def loss(self, logits: losses.Logits, trial: Trial) -> jax.Array:
        return losses.margin(logits, trial.label)

    def update(self, state: ShrinkingState, trial: Trial, feedback: Feedback) -> ShrinkingState:
        has_won, time = feedback.logits.argmax() != trial.label, state.step / jnp.float32(self.steps)
        factor = FIRST_SHRINKING + (LAST_SHRINKING - FIRST_SHRINKING) * jnp.minimum(10 * time, 1)
        radius = jnp.where(has_won, factor * self.threat.norm(state.point - trial.image), state.radius)
        search = self._search(radius).update(state.search, trial, feedback)
        search = search._replace(best_margin=jnp.where(has_won, -jnp.inf, search.best_margin))
        return ShrinkingState(search.point, search.step, radius, search)

    def _search(self, radius: jax.Array) -> Attack:
        return random_search(type(self.threat)(radius), self.steps)
