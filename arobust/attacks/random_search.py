"""Searches without a gradient where Square has no rule: in L0, and among a threat's parameters."""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from arobust.attacks import losses, noise
from arobust.attacks.base import Attack, Feedback, Trial
from arobust.attacks.parametric import ParametricAttack
from arobust.attacks.square import square
from arobust.attacks.threats import CONVEX_BALLS, L0, Image, Threat
from arobust.attacks.thresholds import largest

FIRST_SHARE = 0.5  # of the values that a query redraws; it falls with the square root of the step


class SearchState(NamedTuple):
    point: Image
    step: jax.Array
    parameters: jax.Array
    best: jax.Array  # the parameters of the highest margin so far
    best_margin: jax.Array


class RandomSearch(Attack):
    """Redraws a falling share of the parameters, each at one of its limits, and keeps what helps."""

    queries: ClassVar = (False,)
    norms: ClassVar = ParametricAttack.norms

    def init(self, trial: Trial) -> SearchState:
        start = self._draw(trial, 0)
        return SearchState(self._render(start, trial.image), jnp.int32(0), start, start, jnp.float32(-jnp.inf))

    def loss(self, logits: losses.Logits, trial: Trial) -> jax.Array:
        return losses.margin(logits, trial.label)

    def update(self, state: SearchState, trial: Trial, feedback: Feedback) -> SearchState:
        best, step = jnp.where(feedback.loss > state.best_margin, state.parameters, state.best), state.step + 1
        chances = jnp.abs(noise.uniform(trial.key, 2 * step + 1, best.shape))
        is_redrawn = chances < jnp.maximum(FIRST_SHARE / jnp.sqrt(jnp.float32(step)), self._least_share(best))
        tried = jnp.where(is_redrawn, self._draw(trial, 2 * step), best)
        margin = jnp.fmax(state.best_margin, feedback.loss)
        return SearchState(self._render(tried, trial.image), step, tried, best, margin)

    def _draw(self, trial: Trial, draw: Any) -> jax.Array:
        signs = self.threat.random_signs(trial.key, draw, trial.image)
        return (self.threat.limits(trial.image.shape) * signs).astype(jnp.float32)

    def _least_share(self, parameters: jax.Array) -> Any:
        return 1 / parameters.size

    def _render(self, parameters: jax.Array, image: Image) -> Image:
        return self.threat.apply(parameters, image)


class SparseRandomSearch(RandomSearch):
    """Gives every value a random number. Those of the largest magnitudes go to 0 or 1, by their signs."""

    norms: ClassVar = (L0.name,)

    def _draw(self, trial: Trial, draw: Any) -> jax.Array:
        return noise.uniform(trial.key, draw, trial.image.shape)

    def _least_share(self, parameters: jax.Array) -> Any:
        return 0.5 / jnp.maximum(self.threat.eps, 1)

    def _render(self, parameters: jax.Array, image: Image) -> Image:
        return jnp.where(largest(jnp.abs(parameters), self.threat.eps), (parameters > 0).astype(jnp.float32), image)


def random_search(threat: Threat, budget: Any) -> Attack:
    """Returns the gradient-free attack for this threat, which makes `budget` queries after its start."""
    if threat.name in CONVEX_BALLS:
        return square(threat, budget)
    return (SparseRandomSearch if isinstance(threat, L0) else RandomSearch)(threat, budget)
