"""Implements APGD (Auto-PGD), a PGD that sets its own step size.

Linf and L2: Croce and Hein, "Reliable Evaluation of Adversarial Robustness with an Ensemble of Diverse
Parameter-free Attacks" (2020), Algorithm 1. L1: Croce and Hein, "Mind the Box" (2021), Algorithm 1.
"""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from arobust.attacks import losses
from arobust.attacks.base import Attack, Feedback, Trial, choose
from arobust.attacks.threats import CONVEX_BALLS, L1, L2, Image, Linf, Threat, displace, require_norm


class Visit(NamedTuple):
    """Holds a point that was tried, with its loss and gradient, so that the attack can go back to it."""

    point: Image
    loss: jax.Array
    gradient: Image


class _AutoPgd(Attack):
    """Chooses among APGD's three losses. The choice is traced, so that a model is compiled once for all of them.

    A trial whose target is its own label maximises the cross-entropy. Any other maximises the target's lead over the
    label. With `relative`, that lead is divided by the spread of the logits, which gives the DLR loss.
    """

    relative: Any = True

    def loss(self, logits: losses.Logits, trial: Trial) -> jax.Array:
        lead = losses.lead(logits, trial.label, trial.target)
        targeted = lead / jnp.where(self.relative, losses.spread(logits), 1)
        return jnp.where(trial.target == trial.label, losses.log_odds(logits, trial.label), targeted)


def no_visit(image: Image) -> Visit:
    """Returns a placeholder for the best point, which any real visit beats."""
    return Visit(image, jnp.float32(-jnp.inf), jnp.zeros_like(image))


class ApgdState(NamedTuple):
    """Holds APGD's state. A window is the run of steps after which the step size may halve."""

    point: Image
    step: jax.Array
    previous: Image
    best: Visit
    step_size: jax.Array
    last_loss: jax.Array
    rises: jax.Array  # how many steps of this window raised the loss
    window: jax.Array
    window_end: jax.Array
    # The best loss when the last window ended, or -inf if the step was halved then.
    loss_to_beat: jax.Array


class Apgd(_AutoPgd):
    """Takes steps with momentum in Linf or L2, and halves their size whenever the loss stops rising."""

    norms: ClassVar = (Linf.name, L2.name)

    def _share(self, percent: int) -> jax.Array:
        """Returns that percentage of the steps, and at least 1."""
        return jnp.maximum(self.steps * percent // 100, 1).astype(jnp.int32)

    def init(self, trial: Trial) -> ApgdState:
        threat, shape = self.threat, trial.image.shape
        if isinstance(threat, Linf):
            noise = jax.random.uniform(trial.key, shape, jnp.float32, -1, 1)
        else:
            noise = jax.random.normal(trial.key, shape, jnp.float32)
        point, zero = displace(trial.image, threat.eps * threat.unit(noise)), jnp.int32(0)
        # The authors compare the first step's loss with 0. A cross-entropy of 0 is a log-odds of -inf.
        last_loss = jnp.where(trial.target == trial.label, jnp.float32(-jnp.inf), 0)
        best, size, window = no_visit(point), jnp.float32(2 * threat.eps), self._share(22)
        return ApgdState(point, zero, point, best, size, last_loss, zero, window, window, best.loss)

    def update(self, state: ApgdState, trial: Trial, feedback: Feedback) -> ApgdState:
        first, here = state.step == 0, Visit(state.point, feedback.loss, feedback.gradient)
        best = choose(first | (here.loss > state.best.loss), here, state.best)
        rises = state.rises + (~first & (here.loss > state.last_loss))
        window_ends = state.step == state.window_end
        halve = window_ends & ((rises <= 0.75 * state.window) | (best.loss <= state.loss_to_beat))
        step_size = jnp.where(halve, state.step_size / 2, state.step_size)
        point, _, gradient = choose(halve, best, here)

        stepped = self.threat.project(point + self.threat.ascent(gradient, point, step_size), trial.image)
        weight = jnp.where(first, 1.0, 0.75)
        with_momentum = point + weight * (stepped - point) + (1 - weight) * (point - state.previous)
        next_window = jnp.maximum(state.window - self._share(3), self._share(6))
        return ApgdState(
            point=self.threat.project(with_momentum, trial.image),
            step=state.step + 1,
            previous=point,
            best=best,
            step_size=step_size,
            last_loss=jnp.where(first, state.last_loss, here.loss),
            rises=jnp.where(window_ends, 0, rises),
            window=jnp.where(window_ends, next_window, state.window),
            window_end=state.window_end + jnp.where(window_ends, next_window, 0),
            loss_to_beat=jnp.where(window_ends, jnp.where(halve, -jnp.inf, best.loss), state.loss_to_beat),
        )


class L1ApgdState(NamedTuple):
    point: Image
    step: jax.Array  # within this phase
    phase: jax.Array  # 3, 2, then 1: the multiple of the radius
    best: Visit
    step_size: jax.Array
    support: jax.Array  # how many pixel values the best point had changed, at the last review of the step size


class L1Apgd(_AutoPgd):
    """Takes sparse steps in L1, in three phases: 30%, 30% and 40% of the steps, at 3, 2 and 1 times the radius.

    The wide phases find which pixels matter. Their points lie outside the ball, so the driver does not count them.
    """

    norms: ClassVar = (L1.name,)

    def _steps_in(self, phase: jax.Array) -> jax.Array:
        wide = -(-3 * self.steps // 10)
        return jnp.where(phase > 1, wide, self.steps - 2 * wide)

    def _sparsity(self, state: L1ApgdState, support: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the count of changed values to remember for the next step-size check, and how many to move now."""
        return support, jnp.maximum(jnp.ceil(support / 1.5), 1)

    def init(self, trial: Trial) -> L1ApgdState:
        noise = jax.random.normal(trial.key, trial.image.shape, jnp.float32)
        point = L1(3 * self.threat.eps).project(trial.image + noise, trial.image)
        return L1ApgdState(point, jnp.int32(0), jnp.int32(3), no_visit(point), jnp.float32(0), jnp.float32(0))

    def update(self, state: L1ApgdState, trial: Trial, feedback: Feedback) -> L1ApgdState:
        steps, ball = self._steps_in(state.phase), L1(state.phase * self.threat.eps)
        first, here = state.step == 0, Visit(state.point, feedback.loss, feedback.gradient)
        best = choose(first | (here.loss > state.best.loss), here, state.best)
        is_review = state.step % jnp.maximum(4 * steps // 100, 1) == 0
        support = jnp.where(is_review, jnp.where(best.point != trial.image, jnp.float32(1), 0).sum(), state.support)
        # While the best point is still shedding pixels, go back to it and take a full step.
        restart = first | (support < 0.95 * state.support)
        shorter = jnp.where(is_review, jnp.maximum(state.step_size / 1.5, ball.eps / 10), state.step_size)
        step_size = jnp.where(restart, ball.eps, shorter)
        point, _, gradient = choose(restart, best, here)
        support, moved = self._sparsity(state, support)
        stepped = point + step_size * ball.sparse_direction(gradient, moved)

        narrows = (state.step >= steps) & (state.phase > 1)
        phase = state.phase - narrows
        point = L1(phase * self.threat.eps).project(jnp.where(narrows, best.point, stepped), trial.image)
        return L1ApgdState(point, jnp.where(narrows, 0, state.step + 1), phase, best, step_size, support)

    def is_last(self, state: L1ApgdState) -> jax.Array:
        return (state.phase == 1) & (state.step >= self._steps_in(state.phase))

    @property
    def rounds(self) -> Any:
        return self.steps + 3


def apgd(threat: Threat, steps: int, *, relative: bool = True) -> Attack:
    """Returns the APGD for this norm. Its targeted loss is DLR, or without `relative` the plain logit difference."""
    require_norm(threat, CONVEX_BALLS, "APGD")
    return (L1Apgd if isinstance(threat, L1) else Apgd)(threat, steps, relative)
