"""Implements PGD (Madry et al., 2018), the paper's dense L1 variant, the PGDs that training uses, and MI-FGSM."""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from arobust.attacks import losses
from arobust.attacks.base import Attack, Feedback, Trial
from arobust.attacks.threats import CONVEX_BALLS, L1, L2, Image, Linf


class PgdState(NamedTuple):
    point: Image
    step: jax.Array


class Pgd(Attack):
    """Takes steps of `step_size` up the cross-entropy from a random start, and projects after each."""

    step_size: Any

    def start(self, trial: Trial) -> Image:
        """Returns the first point."""
        return self.threat.sample(trial.key, trial.image)

    def move(self, state: PgdState, trial: Trial, gradient: Image) -> Image:
        """Returns the point after one step from `state.point`."""
        step = self.threat.ascent(gradient, state.point, self.step_size)
        return self.threat.project(state.point + step, trial.image)

    def init(self, trial: Trial) -> PgdState:
        return PgdState(self.start(trial), jnp.int32(0))

    def loss(self, logits: losses.Logits, trial: Trial) -> jax.Array:
        return losses.log_odds(logits, trial.label)

    def update(self, state: PgdState, trial: Trial, feedback: Feedback) -> PgdState:
        return PgdState(self.move(state, trial, feedback.gradient), state.step + 1)


class DenseL1Pgd(Pgd):
    """Reproduces the paper's L1 attack, that of ART 1.10, which uses L2's formulas with the L1 norm put in.

    It spreads the radius over all pixels, where the optimum puts it on a few, and so it is weak.
    """

    norms: ClassVar = (L1.name,)

    def move(self, state: PgdState, trial: Trial, gradient: Image) -> Image:
        point = jnp.clip(state.point + self.step_size * self.threat.unit(gradient), 0, 1)
        return self.threat.shrink(point, trial.image)


class SoftPgd(Pgd):
    """Climbs the cross-entropy against the trial's `target`, which is its label or a probability for each class."""

    def loss(self, logits: losses.Logits, trial: Trial) -> jax.Array:
        return losses.against(logits, trial.target)


class NearbyPgd(SoftPgd):
    """Starts very close to the image, as the attacks of TRADES and MART do."""

    def start(self, trial: Trial) -> Image:
        return trial.image + 0.001 * jax.random.normal(trial.key, trial.image.shape, trial.image.dtype)


class TradesPgd(NearbyPgd):
    """Maximises the KL divergence from the clean prediction, as TRADES does (Zhang et al., 2019, Algorithm 1).

    A trial's `target` must be its clean logits. It cannot start at the image, where the divergence has no gradient.
    """

    norms: ClassVar = CONVEX_BALLS

    def loss(self, logits: losses.Logits, trial: Trial) -> jax.Array:
        return losses.kl_divergence(trial.target, logits)

    def move(self, state: PgdState, trial: Trial, gradient: Image) -> Image:
        if not isinstance(self.threat, L2):
            return super().move(state, trial, gradient)
        # The authors' L2 code has its own step size, clips before it shrinks, and leaves a flat spot at random.
        noise = jax.random.normal(jax.random.fold_in(trial.key, state.step), gradient.shape, gradient.dtype)
        direction = jnp.where((gradient == 0).all(), noise, self.threat.unit(gradient))
        point = jnp.clip(state.point + 2 * self.threat.eps / self.steps * direction, 0, 1)
        return self.threat.project(point, trial.image)


class MomentumState(NamedTuple):
    point: Image
    step: jax.Array
    momentum: Image


class MomentumFgsm(Attack):
    """Starts at the image, and steps by the sign of the sum of all gradients so far, each over its mean magnitude.

    This is MI-FGSM, whose images transfer well: Dong et al., "Boosting Adversarial Attacks with Momentum" (2018).
    """

    step_size: Any
    norms: ClassVar = (Linf.name,)

    def init(self, trial: Trial) -> MomentumState:
        return MomentumState(trial.image, jnp.int32(0), jnp.zeros_like(trial.image))

    def loss(self, logits: losses.Logits, trial: Trial) -> jax.Array:
        return losses.log_odds(logits, trial.label)

    def update(self, state: MomentumState, trial: Trial, feedback: Feedback) -> MomentumState:
        size = jnp.abs(feedback.gradient).mean()
        momentum = state.momentum + feedback.gradient / jnp.where(size == 0, 1, size)
        point = state.point + self.threat.ascent(momentum, state.point, self.step_size)
        return MomentumState(self.threat.project(point, trial.image), state.step + 1, momentum)
