"""Attacks a model that ignores a pixel while its value lies in some range, as behind `relu(x - 0.07)` or a clamp.

In such a dead zone the gradient is exact but zero, so an ordinary attack never learns what lies past the zone's edge.
"""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from arobust.attacks.annealed import AnnealedPgd, AnnealedState
from arobust.attacks.base import Feedback, Trial, choose
from arobust.attacks.threats import L1, Image, Linf, NormBall, displace
from arobust.attacks.thresholds import least_float

SHIFTS = 8  # how many brighter and darker copies of an image are searched for a gradient
HALVINGS = 10  # of the interval in which an edge lies
SEARCH_ROUNDS = 1 + SHIFTS + 2 * HALVINGS


def shifted(image: Image, eps: Any, index: jax.Array) -> Image:
    """Returns the copy with this index, from 0 to `SHIFTS` - 1, whose values all move up or all move down.

    They move by up to the most that the radius allows a single one. They keep their order even at a wall of the box,
    so that max-pooling picks the same pixels as in the image.
    """
    shift = jnp.minimum(eps, 1) * (1 - 2 * (index % 2)) * (index // 2 + 1) / jnp.float32(SHIFTS // 2)
    return image + 0.999 * (jnp.clip(image + shift, 0, 1) - image)


class WakingState(NamedTuple):
    """Holds the search for each pixel's live range, in which it has a gradient, and the climb within those ranges."""

    point: Image
    step: jax.Array
    low: Image  # the lowest value that is known to be live
    high: Image  # the highest
    promise: Image  # what the gradient predicts for a move to the first live value, or -inf if none was found
    dead: Image  # the other end of the interval that is being halved
    climb: AnnealedState


class Waking(AnnealedPgd):
    """Finds the edges of each pixel's live range, all pixels at once, and then climbs within those ranges.

    A dead pixel waits at its edge, where the model's answer is the same but the gradient is not zero. It costs nothing
    while it waits, and its whole distance from the image once it moves on. So each round makes two queries: for the
    gradient, and then for the verdict, with the waiting pixels put back.
    """

    queries: ClassVar = (True, False)

    def init(self, trial: Trial) -> WakingState:
        image = trial.image
        return WakingState(
            image, jnp.int32(0), image, image, jnp.full_like(image, -jnp.inf), image, super().init(trial)
        )

    def update(self, state: WakingState, trial: Trial, feedback: Feedback) -> WakingState:
        image = trial.image
        if feedback.gradient is None:
            return state._replace(point=state.climb.point, step=state.step + 1)
        climb, ball = self._climb(state.climb, trial, feedback.gradient, image > state.low, image < state.high)
        moved, waits = _project(climb.point, image, state.low, state.high, ball)
        climb = climb._replace(point=jnp.where(waits, jnp.clip(image, state.low, state.high), moved))
        climbed = state._replace(point=jnp.where(waits, image, moved), climb=climb)
        return choose(state.step < SEARCH_ROUNDS, self._search(state, image, feedback.gradient), climbed)

    def _search(self, state: WakingState, image: Image, gradient: Image) -> WakingState:
        """Looks for a live value of each pixel, and then bisects for the edge below it and for the edge above it."""
        step, tried, live = state.step, state.point, gradient != 0
        down, up = step - SHIFTS, step - SHIFTS - HALVINGS  # how many halvings of each search are done after this one
        # The image's own value is best. Between the two sides of a dead zone, the gradient decides.
        promise = jnp.where(step == 0, jnp.inf, gradient * (tried - image))
        better = (down <= 0) & live & (promise > state.promise)
        low = jnp.where(better | (live & (down > 0) & (up <= 0)), tried, state.low)
        high = jnp.where(better | (live & (up > 0)), tried, state.high)
        floor = jnp.where(low > image, image, jnp.maximum(image - self.threat.eps, 0))
        ceiling = jnp.where(high < image, image, jnp.minimum(image + self.threat.eps, 1))
        dead = jnp.select([down == 0, up == 0, live], [floor, ceiling, state.dead], tried)
        following = jnp.select(
            [down < 0, up < 0, up < HALVINGS],
            [shifted(image, self.threat.eps, step), (low + dead) / 2, (high + dead) / 2],
            jnp.clip(image, low, high),
        )
        promise = jnp.where(better, promise, state.promise)
        return WakingState(image, step, low, high, promise, dead, state.climb._replace(point=following))

    def is_last(self, state: WakingState) -> jax.Array:
        return state.step >= SEARCH_ROUNDS + self.steps

    @property
    def rounds(self) -> Any:
        return SEARCH_ROUNDS + self.steps + 1


def _project(point: Image, image: Image, low: Image, high: Image, ball: NormBall) -> tuple[Image, jax.Array]:
    """Returns values near `point` within the live ranges, and which pixels wait so that the others fit in the ball."""
    if isinstance(ball, Linf):
        return ball.project(jnp.clip(point, low, high), image), jnp.zeros(image.shape, bool)
    delta, edge, order = point - image, jnp.clip(image, low, high) - image, 1 if isinstance(ball, L1) else 2

    # At a given price of the radius, each pixel alone minimises (move - delta)^2 / 2 + price * |move|^order / order.
    def moves(price: jax.Array) -> Image:
        shrunk = jnp.sign(delta) * jnp.maximum(jnp.abs(delta) - price, 0) if order == 1 else delta / (1 + price)
        return jnp.clip(shrunk, low - image, high - image)

    def waiting(price: jax.Array) -> jax.Array:
        move = moves(price)
        return (edge != 0) & ((edge - delta) ** 2 <= (move - delta) ** 2 + 2 * price * jnp.abs(move) ** order / order)

    def fits(price: jax.Array, waits: jax.Array) -> jax.Array:
        return ball.norm(jnp.where(waits, 0, moves(price))) <= ball.eps

    waits = waiting(least_float(lambda price: fits(price, waiting(price))))
    # The last pixel that was made to wait has freed a part of the radius, which the others share.
    return displace(image, moves(least_float(lambda price: fits(price, waits)))), waits
