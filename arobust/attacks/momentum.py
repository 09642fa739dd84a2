"""Implements MI-FGSM: Dong et al., "Boosting Adversarial Attacks with Momentum" (2018). Its images transfer well."""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from arobust.attacks import losses
from arobust.attacks.base import Attack, Feedback, Trial
from arobust.attacks.threats import Image


class MomentumState(NamedTuple):
    point: Image
    step: jax.Array
    momentum: Image


class MomentumFgsm(Attack):
    """Starts at the image, and steps by the sign of the sum of all gradients so far, each over its mean magnitude."""

    step_size: Any
    norms: ClassVar = ("linf",)

    def init(self, trial: Trial) -> MomentumState:
        return MomentumState(trial.image, jnp.int32(0), jnp.zeros_like(trial.image))

    def loss(self, logits: losses.Logits, trial: Trial) -> jax.Array:
        return losses.log_odds(logits, trial.label)

    def update(self, state: MomentumState, trial: Trial, feedback: Feedback) -> MomentumState:
        size = jnp.abs(feedback.gradient).mean()
        momentum = state.momentum + feedback.gradient / jnp.where(size == 0, 1, size)
        point = state.point + self.threat.ascent(momentum, state.point, self.step_size)
        return MomentumState(self.threat.project(point, trial.image), state.step + 1, momentum)
