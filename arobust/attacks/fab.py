"""Implements targeted FAB, which walks along the decision boundary towards the image.

Croce and Hein, "Minimally Distorted Adversarial Examples with a Fast Adaptive Boundary Attack" (2020). Its points are
not confined to the ball: the driver counts one only when it falls inside.
"""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from arobust.attacks import losses
from arobust.attacks.base import Attack, Feedback, Trial
from arobust.attacks.threats import CONVEX_BALLS, L1, L2, Image, NormBall, require_norm
from arobust.attacks.thresholds import least_float

OVERSHOOT = 1.05  # steps go this far past the linearised boundary, so as to cross the real one
MOST_BIAS = 0.1  # the greatest weight of the step from the image, against that from the present point
STEP_BACK = 0.9  # a misclassified point keeps this share of its perturbation
# Each of Newton's steps halves either the distance left or the rate of closing it, so these reach float32's precision.
NEWTON_STEPS = 24


class FabState(NamedTuple):
    point: Image
    step: jax.Array


class Fab(Attack):
    """Each round steps to the linearised boundary with the target, then backs towards the image if it has crossed."""

    queries: ClassVar = (True, False)
    norms: ClassVar = CONVEX_BALLS

    def init(self, trial: Trial) -> FabState:
        return FabState(trial.image, jnp.int32(0))

    def loss(self, logits: losses.Logits, trial: Trial) -> jax.Array:
        return losses.lead(logits, trial.label, trial.target)

    def update(self, state: FabState, trial: Trial, feedback: Feedback) -> FabState:
        point, image, normal = state.point, trial.image, feedback.gradient
        if normal is None:
            crossed = feedback.logits.argmax() != trial.label
            return FabState(jnp.where(crossed, image + STEP_BACK * (point - image), point), state.step)
        from_point = step_to_plane(self.threat, point, normal, feedback.loss)
        from_image = step_to_plane(self.threat, image, normal, feedback.loss + (normal * (image - point)).sum())
        near, far = (jnp.maximum(self.threat.norm(delta), 1e-8) for delta in (from_point, from_image))
        bias = jnp.minimum(near / (near + far), MOST_BIAS)
        point = (1 - bias) * (point + OVERSHOOT * from_point) + bias * (image + OVERSHOOT * from_image)
        return FabState(jnp.clip(point, 0, 1), state.step + 1)

    @property
    def rounds(self) -> int:
        return self.steps


def step_to_plane(threat: NormBall, point: Image, normal: Image, height: jax.Array) -> Image:
    """Returns the step of least norm with `height + normal . step = 0` that keeps `point` in the box.

    If the plane is out of reach, it goes as far towards it as the box allows.
    """
    require_norm(threat, Fab.norms, "FAB")
    direction = -jnp.sign(normal) * jnp.where(height < 0, -1, 1)
    room = jnp.where(direction > 0, 1 - point, point)
    # The plane is the same at any scale, and this one keeps squares from underflowing.
    peak = jnp.maximum(jnp.abs(normal).max(), 1e-30)
    slopes, needed = jnp.abs(normal) / peak, jnp.abs(height) / peak
    if isinstance(threat, L1):
        return direction * _fill_steepest_first(slopes, room, needed)
    return direction * _fill_together(slopes, slopes if isinstance(threat, L2) else 1.0, room, needed)


def _fill_together(slopes: Image, speeds: Image | float, room: Image, needed: jax.Array) -> Image:
    """Returns how far each pixel moves in Linf or L2, so that the sum of `slopes * moves` is `needed`.

    All pixels move for the same time, each at its own speed, and stop when they have used up their `room`. The sum
    is concave and piecewise linear in that time, so Newton's method rises to the exact answer in a few steps.
    """

    def newton(times: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        time = times[1]
        stopped = time * speeds >= room
        gained, rate = jnp.where(stopped, slopes * room, 0).sum(), jnp.where(stopped, 0, slopes * speeds).sum()
        return time, jnp.where(rate > 0, (needed - gained) / rate, time)

    _, time = jax.lax.platform_dependent(
        (jnp.float32(-1), jnp.float32(0)),
        cpu=lambda start: jax.lax.while_loop(lambda times: times[1] > times[0], newton, start),
        # An accelerator would wait for the host to read a loop's condition at every step.
        default=lambda start: jax.lax.fori_loop(0, NEWTON_STEPS, lambda _, times: newton(times), start, unroll=True),
    )
    return jnp.minimum(jnp.minimum(time, 1e30) * speeds, room)


def _fill_steepest_first(slopes: Image, room: Image, needed: jax.Array) -> Image:
    """Returns how far each pixel moves in L1: the steepest use up their `room` first, until `needed` is gained."""
    gains = slopes * room
    last = least_float(lambda slope: jnp.where(slopes > slope, gains, 0).sum() <= needed)
    full, partial = jnp.where(slopes > last, gains, 0).sum(), jnp.where(slopes == last, gains, 0).sum()
    share = jnp.where(partial > 0, jnp.clip((needed - full) / partial, 0, 1), 0)
    return room * jnp.where(slopes > last, 1, jnp.where(slopes == last, share, 0))
