"""Attacks a `ParametricThreat`. Each state has the `parameters` from which its point was rendered."""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from arobust.attacks import losses
from arobust.attacks.base import Attack, Feedback, Trial
from arobust.attacks.threats import BALLS, THREATS, Image

FIRST_STEP, LAST_STEP = 1.0, 0.05  # as shares of a parameter's limit
MOMENTUM = 0.5
STEPS_FOR_A_RANDOM_START = 50  # Only a long trial has time to recover from one.


class ParametricState(NamedTuple):
    point: Image
    step: jax.Array
    parameters: jax.Array
    velocity: Any = None


class ParametricAttack(Attack):
    """Maximises the target's lead over the label, or the log-odds if the target is the label."""

    norms: ClassVar = tuple(name for name in THREATS if name not in BALLS)

    def loss(self, logits: losses.Logits, trial: Trial) -> jax.Array:
        return losses.lead_or_log_odds(logits, trial.label, trial.target)

    def _at(self, parameters: jax.Array, step: Any, trial: Trial, velocity: Any = None) -> ParametricState:
        return ParametricState(self.threat.apply(parameters, trial.image), jnp.int32(step), parameters, velocity)


class ParametricPgd(ParametricAttack):
    """Takes signed steps with momentum, which shrink along a cosine. The gradient is pulled back through `apply`."""

    def init(self, trial: Trial) -> ParametricState:
        size = self.threat.limits(trial.image.shape) * jnp.where(self.steps < STEPS_FOR_A_RANDOM_START, 0.01, 0.5)
        start = (size * self.threat.random_signs(trial.key, 0, trial.image)).astype(jnp.float32)
        return self._at(start, 0, trial, jnp.zeros_like(start))

    def update(self, state: ParametricState, trial: Trial, feedback: Feedback) -> ParametricState:
        _, pull_back = jax.vjp(lambda parameters: self.threat.apply(parameters, trial.image), state.parameters)
        velocity = MOMENTUM * state.velocity + (1 - MOMENTUM) * jnp.sign(pull_back(feedback.gradient)[0])
        size = LAST_STEP + (FIRST_STEP - LAST_STEP) * (1 + jnp.cos(jnp.pi * state.step / jnp.float32(self.steps))) / 2
        limits = self.threat.limits(trial.image.shape)
        parameters = jnp.clip(state.parameters + size * limits * velocity, -limits, limits).astype(jnp.float32)
        return self._at(parameters, state.step + 1, trial, velocity)


class GridSearch(ParametricAttack):
    """Tries the points of the threat's grid in their order, from the one with the index `first`."""

    first: Any
    queries: ClassVar = (False,)

    def init(self, trial: Trial) -> ParametricState:
        return self._at_step(jnp.int32(0), trial)

    def update(self, state: ParametricState, trial: Trial, feedback: Feedback) -> ParametricState:
        return self._at_step(state.step + 1, trial)

    def _at_step(self, step: jax.Array, trial: Trial) -> ParametricState:
        shares = jnp.take(jnp.asarray(self.threat.grid, jnp.float32), self.first + step, axis=0, mode="clip")
        return self._at((shares * self.threat.limits(trial.image.shape)).astype(jnp.float32), step, trial)
