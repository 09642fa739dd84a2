"""Attacks in L0: it sends to 0 or 1 the values that promise the most, by a running mean of the gradient.

A value that was chosen gets its gradient from the far end of its move, and one that was not from the near end, so over
the steps the mean approaches what the whole move gains.
"""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from arobust.attacks import losses, noise
from arobust.attacks.base import Attack, Feedback, Trial
from arobust.attacks.threats import L0, Image
from arobust.attacks.threats.base import nonzero
from arobust.attacks.thresholds import largest

MEMORY = 10  # steps, of the running mean
JITTER = 0.5  # how far noise changes a value's promise at first, as a share of it
LAST_VALUE = 0.7  # what the least useful of the chosen values is taken to gain, as a share of their mean


class SparseState(NamedTuple):
    point: Image
    step: jax.Array
    mean: Image  # of the gradient
    allowed: jax.Array  # how many values may change
    least: jax.Array  # the fewest with which the target has won, or infinity
    estimate: jax.Array  # the fewest with which it has won, or seemed about to


class SparsePgd(Attack):
    """Changes `eps` values. It maximises the target's lead, or the log-odds if the target is the label."""

    norms: ClassVar = (L0.name,)

    def init(self, trial: Trial) -> SparseState:
        unknown = jnp.float32(jnp.inf)
        return SparseState(trial.image, jnp.int32(0), jnp.zeros_like(trial.image), jnp.float32(0), unknown, unknown)

    def loss(self, logits: losses.Logits, trial: Trial) -> jax.Array:
        return losses.lead_or_log_odds(logits, trial.label, trial.target)

    def update(self, state: SparseState, trial: Trial, feedback: Feedback) -> SparseState:
        mean = state.mean + (feedback.gradient - state.mean) / jnp.float32(jnp.minimum(state.step + 1, MEMORY))
        wall = (mean > 0).astype(jnp.float32)
        gains = mean * (wall - trial.image)
        state = self._recount(state, trial, feedback.loss, gains)
        jitter = JITTER * (1 - state.step / jnp.float32(self.steps)) * noise.uniform(trial.key, state.step, gains.shape)
        point = jnp.where(largest(gains * (1 + jitter), state.allowed), wall, trial.image)
        return state._replace(point=point, step=state.step + 1, mean=mean)

    def _recount(self, state: SparseState, trial: Trial, lead: jax.Array, gains: Image) -> SparseState:
        return state._replace(allowed=jnp.float32(self.threat.eps))


class Sparsest(SparsePgd):
    """Changes more values until the target wins, and from then on always fewer than it has won with."""

    def _recount(self, state: SparseState, trial: Trial, lead: jax.Array, gains: Image) -> SparseState:
        used, has_won = self.threat.norm(state.point - trial.image), lead > 0
        of_chosen = jnp.where(state.point != trial.image, gains, 0).sum() / nonzero(used)
        missing = -lead / nonzero(jnp.where(used == 0, gains.max(), LAST_VALUE * of_chosen))
        fewer = jnp.clip(jnp.ceil(used + missing / 2), jnp.floor(0.7 * used), used - 1)
        more = state.allowed + jnp.clip(jnp.ceil(missing), 1, jnp.maximum(state.allowed, 30))
        count = jnp.select([has_won, jnp.isfinite(state.least)], [fewer, state.allowed], more)
        estimate = jnp.select([has_won, used > 0], [used, used + 1 + 2 * missing], jnp.inf)
        return state._replace(
            allowed=jnp.clip(count, 1, gains.size),
            least=jnp.where(has_won, used, state.least),
            estimate=jnp.fmin(state.estimate, estimate),
        )

    def _findings(self, state: SparseState) -> dict[str, Any]:
        return {"best_loss": -state.estimate}
