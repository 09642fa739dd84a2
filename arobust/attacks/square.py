"""Implements the Square attack, a random search that needs no gradient.

Andriushchenko et al., "Square Attack" (2020), Algorithms 1 to 3; in L1, Croce and Hein, "Mind the Box" (2021). The
authors' code shares each window among a batch. Here every example draws its own.
"""

import math
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from arobust.attacks import losses
from arobust.attacks.base import Attack, Feedback, Trial
from arobust.attacks.threats import CONVEX_BALLS, L1, L2, Image, Linf, Threat, displace, require_norm

FIRST_AREA = 0.8  # the share of the image that the first window covers
# The window's area halves after each of these queries, whatever the budget, as in AutoAttack.
HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)


class SquareState(NamedTuple):
    point: Image
    step: jax.Array
    best: Image
    best_margin: jax.Array


class _Draw(NamedTuple):
    """Holds the random choices of one query. Linf uses only the first of the two windows."""

    halvings: jax.Array  # how often the area has halved
    corners: jax.Array  # (window, 2): the top row and left column of each window
    rows: jax.Array  # (window, height): whether the window covers that row
    columns: jax.Array  # (window, width): likewise
    signs: jax.Array  # one for each channel
    transposed: jax.Array  # whether the pattern of L2 and L1 lies on its side


class Square(Attack):
    """Starts from vertical stripes in Linf, then sets random windows to +eps or -eps and keeps what helps."""

    queries: ClassVar = (False,)
    norms: ClassVar[tuple[str, ...]] = (Linf.name,)

    def init(self, trial: Trial) -> SquareState:
        point = self.start(jax.random.fold_in(trial.key, self.steps + 1), trial.image)
        return SquareState(point, jnp.int32(0), point, jnp.float32(-jnp.inf))

    def loss(self, logits: losses.Logits, trial: Trial) -> jax.Array:
        return losses.margin(logits, trial.label)

    def update(self, state: SquareState, trial: Trial, feedback: Feedback) -> SquareState:
        better = feedback.loss > state.best_margin
        best = jnp.where(better, state.point, state.best)
        point = self.propose(best, trial.image, self._draw(trial, state.step))
        return SquareState(point, state.step + 1, best, jnp.where(better, feedback.loss, state.best_margin))

    def start(self, key: jax.Array, image: Image) -> Image:
        """Returns the first point."""
        signs = 2 * jax.random.bernoulli(key, np.float32(0.5), image.shape[1:]).astype(image.dtype) - 1
        return jnp.clip(image + self.threat.eps * signs, 0, 1)

    def propose(self, best: Image, image: Image, draw: _Draw) -> Image:
        """Returns a random change of the best point so far."""
        # A row of the image at a time: XLA cannot vectorise a loop over three channels.
        change = jnp.where(draw.columns[0, :, None], 2 * self.threat.eps * draw.signs, 0).ravel()
        rows = best.reshape(len(best), -1) + jnp.where(draw.rows[0, :, None], jax.lax.optimization_barrier(change), 0)
        return self.threat.project(rows, image.reshape(rows.shape)).reshape(image.shape)

    def sides(self, height: int, width: int) -> list[int]:
        """Returns the window's side after each number of halvings of its area."""
        sides = [round(math.sqrt(FIRST_AREA / 2**halvings * height * width)) for halvings in range(len(HALVINGS) + 1)]
        if not isinstance(self.threat, Linf):  # The pattern of L2 and L1 needs an odd side of at least 3.
            sides = [max(side, 3) | 1 for side in sides]
        return [min(max(side, 1), height, width) for side in sides]

    def _draw(self, trial: Trial, query: jax.Array) -> _Draw:
        height, width, channels = trial.image.shape
        chances = jax.random.uniform(jax.random.fold_in(trial.key, query), (5 + channels,), jnp.float32)
        halvings = (query > jnp.array(HALVINGS)).sum(dtype=jnp.int32)
        side = jnp.array(self.sides(height, width))[halvings]
        corners = (chances[:4].reshape(2, 2) * (jnp.array([height, width]) - side)).astype(jnp.int32)
        rows, columns = (
            (jnp.arange(size) >= first) & (jnp.arange(size) < first + side)
            for size, first in ((height, corners[:, :1]), (width, corners[:, 1:]))
        )
        signs = jnp.where(chances[5:] < 0.5, jnp.float32(-1), 1)
        return _Draw(halvings, corners, rows, columns, signs, transposed=chances[4] < 0.5)


class MassSquare(Square):
    """Starts from a grid of bumps in L2 or L1, then moves the perturbation's mass between random windows."""

    norms: ClassVar = (L2.name, L1.name)

    def start(self, key: jax.Array, image: Image) -> Image:
        # The authors' code fails where the tiles overrun the image, or it has under 5 rows. These are cropped.
        height, width, channels = image.shape
        side = max(height // 5, 2)
        offset, rows, columns = max((height - 5 * side) // 2, 0), max(height // side, 1), max(width // side, 1)
        heads = jax.random.bernoulli(key, np.float32(0.5), shape=(rows, 1, columns, 1, 1 + channels))
        pattern = _pattern(side, self.threat.order)
        tile = pattern[:, None, :, None], pattern.T[:, None, :, None]
        tiles = (jnp.where(heads[..., :1], *tile) * jnp.where(heads[..., 1:], 1, -1)).reshape(rows * side, -1, channels)
        delta = jnp.pad(tiles, [(offset, height), (offset, width), (0, 0)])[:height, :width]
        return self._onto_sphere(delta, image)

    def propose(self, best: Image, image: Image, draw: _Draw) -> Image:
        delta, eps = best - image, self.threat.eps
        target, source = draw.rows[:, :, None, None] & draw.columns[:, None, :, None]
        shape = draw.signs * self._pattern_at(draw, *image.shape[:2]) + self._unit_channels(jnp.where(target, delta, 0))
        freed = self._channel_norms(jnp.where(target | source, delta, 0))
        channels, used = image.shape[2], self.threat.norm(delta)
        if self.threat.order == 2:
            mass = jnp.sqrt(jnp.maximum(eps**2 - used**2, 0) / channels + freed**2)
        else:
            mass = jnp.maximum(eps - used, 0) + channels * freed
        moved = jnp.where(target, mass * self._unit_channels(shape), jnp.where(source, 0, delta))
        return self._onto_sphere(moved, image)

    def _onto_sphere(self, delta: Image, image: Image) -> Image:
        if self.threat.order == 1:
            return self.threat.project(image + delta, image)
        return displace(image, self.threat.eps * delta / (self.threat.norm(delta) + 1e-12))

    def _channel_norms(self, delta: Image) -> jax.Array:
        # Over rows first, which XLA can vectorise, as it cannot a sum that keeps three channels.
        totals = (jnp.abs(delta) ** self.threat.order).reshape(len(delta), -1).sum(0).reshape(delta.shape[1:]).sum(0)
        return totals if self.threat.order == 1 else jnp.sqrt(totals)

    def _unit_channels(self, delta: Image) -> Image:
        return delta / (self._channel_norms(delta) + 1e-12)

    def _pattern_at(self, draw: _Draw, height: int, width: int) -> jax.Array:
        """Returns an image that is zero but for the pattern in the first window."""
        # The side is traced, so the pattern of every side is laid out beforehand.
        sheets = np.zeros((len(HALVINGS) + 1, 2, 2 * height, 2 * width), np.float32)
        for sheet, side in zip(sheets, self.sides(height, width), strict=True):
            pattern = _pattern(side, self.threat.order)
            sheet[:, height : height + side, width : width + side] = pattern, pattern.T
        sheet_index = draw.halvings, draw.transposed.astype(jnp.int32)
        corner = *sheet_index, height - draw.corners[0, 0], width - draw.corners[0, 1]
        return jax.lax.dynamic_slice(sheets, corner, (1, 1, height, width)).reshape(height, width, 1)


def _pattern(side: int, order: int) -> np.ndarray:
    """Returns the square pattern that is written into a window: a bump above a dip, scaled to norm 1."""
    halves = [sign * _bump(rows, side, order) for sign, rows in ((1, side // 2), (-1, side - side // 2)) if rows]
    return _unit(np.concatenate(halves), order)


def _bump(rows: int, columns: int, order: int) -> np.ndarray:
    """Returns a peak of norm 1, made of concentric rectangles that are stacked on each other."""
    rings = np.maximum.outer(np.abs(np.arange(rows) - rows // 2), np.abs(np.arange(columns) - columns // 2))
    heights = np.arange(1.0, max(rows, columns) // 2 + 2) ** (-2 if order == 2 else -4)
    return _unit(heights[::-1].cumsum()[::-1][rings], order)


def _unit(array: np.ndarray, order: int) -> np.ndarray:
    return (array / np.linalg.norm(array.ravel(), order)).astype(np.float32)


def square(threat: Threat, budget: int) -> Attack:
    """Returns the Square attack for this norm, which makes `budget` queries after its start."""
    require_norm(threat, CONVEX_BALLS, "Square")
    return (Square if isinstance(threat, Linf) else MassSquare)(threat, budget)
