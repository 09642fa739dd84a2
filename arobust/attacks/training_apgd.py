"""Implements the APGD that training uses (Croce and Hein, 2022; Singh et al., 2023).

It differs from the evaluation's in that it starts at the image itself, never stops early, and returns the point of
highest loss. In L1 it keeps to one radius, and its first step moves 5% of the values.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from arobust.adapters.feedback import query
from arobust.attacks import losses
from arobust.attacks.apgd import Apgd, ApgdState, L1Apgd, L1ApgdState, no_visit
from arobust.attacks.base import ITERATION_SCOPE, Attack, Trial, batch_loss, choose
from arobust.attacks.threats import L1, NormBall

_FIRST_SHARE_IN_L1 = 0.05


class Strongest(NamedTuple):
    """Each image's point of highest loss, that loss, and whether the image was classified correctly at every point."""

    images: jax.Array
    loss: jax.Array
    survived: jax.Array


class _Dense(Apgd):
    def init(self, trial: Trial) -> ApgdState:
        start = trial.image
        return super().init(trial._replace(target=trial.label))._replace(point=start, previous=start)

    def loss(self, logits: losses.Logits, trial: Trial) -> jax.Array:
        return losses.against(logits, trial.target)


class _Sparse(L1Apgd):
    def init(self, trial: Trial) -> L1ApgdState:
        return L1ApgdState(trial.image, jnp.int32(0), jnp.int32(1), no_visit(trial.image), *jnp.zeros(2, jnp.float32))

    def loss(self, logits: losses.Logits, trial: Trial) -> jax.Array:
        return losses.against(logits, trial.target)

    def _steps_in(self, phase: jax.Array) -> Any:
        return self.steps

    def _sparsity(self, state: L1ApgdState, support: jax.Array) -> tuple[jax.Array, jax.Array]:
        first, size = state.step == 0, jnp.float32(state.point.size)
        return choose(first, (size, jnp.ceil(_FIRST_SHARE_IN_L1 * size)), super()._sparsity(state, support))


def for_threat(threat: NormBall, steps: Any) -> Attack:
    """Returns the attack for this norm. A trial's target is its label, or a probability for each class."""
    return (_Sparse if isinstance(threat, L1) else _Dense)(threat, steps)


def strongest(classifier: Callable[[jax.Array], jax.Array], attack: Attack, trials: Trial) -> Strongest:
    """Runs an attack from `for_threat` on a batch, at the cost of a gradient for each step and one more forward pass.

    An image that met a non-finite gradient comes back as NaN, so that it cannot pass for a failed attack.
    """

    def step(_: jax.Array, carry: tuple[Any, jax.Array, jax.Array]) -> tuple[Any, jax.Array, jax.Array]:
        states, survived, finite = carry
        feedback = query(classifier, batch_loss(attack, trials), states.point)
        survived &= feedback.logits.argmax(-1) == trials.label
        finite &= jax.vmap(lambda gradient: jnp.isfinite(gradient).all())(feedback.gradient)
        return jax.vmap(attack.update)(states, trials, feedback), survived, finite

    everyone = jnp.ones(len(trials.image), bool)
    start = jax.vmap(attack.init)(trials), everyone, everyone
    with jax.named_scope(ITERATION_SCOPE):
        states, survived, finite = jax.lax.fori_loop(0, attack.steps, step, start)
    last = query(classifier, batch_loss(attack, trials), states.point, with_gradient=False)
    found = stronger(
        Strongest(states.best.point, states.best.loss, survived),
        Strongest(states.point, last.loss, last.logits.argmax(-1) == trials.label),
    )
    return found._replace(images=jax.vmap(jnp.where, (0, 0, None))(finite, found.images, jnp.nan))


def stronger(first: Strongest, second: Strongest) -> Strongest:
    """Keeps each image's version of higher loss, or one that is NaN. It has survived if it did so in both."""
    first_failed, second_failed = (jnp.isnan(each.images).any(axis=(1, 2, 3)) for each in (first, second))
    is_second = ~first_failed & (second_failed | (second.loss > first.loss))
    return jax.vmap(choose)(is_second, second, first)._replace(survived=first.survived & second.survived)
