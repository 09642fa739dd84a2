"""Defines the threat models, which say what an attacker may do to an image. Every method takes a single example."""

import abc
import dataclasses
import math
from collections.abc import Collection
from fractions import Fraction
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from arobust.attacks.pytrees import pytree
from arobust.attacks.thresholds import kth_largest, least_float
from arobust.errors import UserError, unknown

Image = Float[Array, "height width channels"]
Pixels = Float[Array, "*pixels"]  # an image in any shape, where each value is treated alone

# How far past the radius float32 rounding may carry a point that is still accepted.
RELATIVE_SLACK = 1e-5
ABSOLUTE_SLACK = 1e-7


@dataclasses.dataclass(frozen=True)
class ThreatModel(abc.ABC):
    """A point is feasible if it lies within `eps` of the image (in the ball) and its pixels in [0, 1] (in the box)."""

    eps: Any  # the radius in pixel units, which may be traced
    name: ClassVar[str]  # the norm's name in configs and columns, such as "linf"

    @abc.abstractmethod
    def norm(self, delta: Image) -> jax.Array:
        """Returns the size of a perturbation."""

    @abc.abstractmethod
    def sample(self, key: jax.Array, image: Image) -> Image:
        """Returns a random feasible point."""

    @abc.abstractmethod
    def ascent(self, gradient: Image, point: Image, size: Any) -> Image:
        """Returns a step of norm `size` up the gradient from `point`. A zero gradient gives a zero step."""

    @abc.abstractmethod
    def project(self, point: Image, image: Image) -> Image:
        """Returns a feasible point near `point`. In Linf and L1 it is the nearest."""

    def contains(self, point: Image, image: Image) -> jax.Array:
        """Returns whether `point` is feasible, allowing for float32 rounding. A point with NaNs is not."""
        in_box = jnp.abs(point - jnp.clip(point, 0, 1)).sum() == 0  # faster than reducing bools
        return in_box & (self.norm(point - image) <= self.eps * (1 + RELATIVE_SLACK) + ABSOLUTE_SLACK)

    def unit(self, direction: Image) -> Image:
        """Scales `direction` to norm 1. Zero stays zero."""
        # Dividing by the peak first keeps the squares of a tiny gradient from underflowing.
        direction = direction / _nonzero(jnp.abs(direction).max())
        return direction / _nonzero(self.norm(direction))

    def shrink(self, point: Image, image: Image) -> Image:
        """Moves `point` straight towards `image` until it is in the ball, then clips it to the box."""
        delta = point - image
        return displace(image, delta * jnp.minimum(1, self.eps / _nonzero(self.norm(delta))))


@pytree
class Linf(ThreatModel):
    """Allows each pixel value to change by at most `eps`."""

    name = "linf"

    def norm(self, delta: Image) -> jax.Array:
        return jnp.abs(delta).max()

    def sample(self, key: jax.Array, image: Image) -> Image:
        return self.project(image + self.eps * jax.random.uniform(key, image.shape, image.dtype, -1, 1), image)

    def ascent(self, gradient: Image, point: Image, size: Any) -> Image:
        return size * jnp.sign(gradient)

    def project(self, point: Pixels, image: Pixels) -> Pixels:
        return jnp.clip(jnp.clip(point, image - self.eps, image + self.eps), 0, 1)


@pytree
class L2(ThreatModel):
    """Allows a perturbation whose Euclidean length is at most `eps`."""

    name = "l2"

    def norm(self, delta: Image) -> jax.Array:
        return jnp.sqrt(jnp.square(delta).sum())

    def sample(self, key: jax.Array, image: Image) -> Image:
        direction_key, radius_key = jax.random.split(key)
        radius = self.eps * jax.random.uniform(radius_key, (), image.dtype) ** (1 / image.size)
        return displace(image, radius * self.unit(jax.random.normal(direction_key, image.shape, image.dtype)))

    def ascent(self, gradient: Image, point: Image, size: Any) -> Image:
        return size * self.unit(gradient)

    def project(self, point: Image, image: Image) -> Image:
        return self.shrink(point, image)


@pytree
class L1(ThreatModel):
    """Allows changes whose absolute values sum to at most `eps`.

    It follows Croce and Hein, "Mind the Box: l1-APGD for Sparse Adversarial Attacks on Image Classifiers" (2021).
    """

    name = "l1"
    # The most that one step of `ascent` moves a pixel. It sets how many pixels share the step.
    PIXEL_STEP: ClassVar[float] = 0.1

    def norm(self, delta: Image) -> jax.Array:
        return jnp.abs(delta).sum()

    def sample(self, key: jax.Array, image: Image) -> Image:
        direction_key, radius_key = jax.random.split(key)
        radius = self.eps * jnp.sqrt(jax.random.uniform(radius_key, (), image.dtype))
        return displace(image, radius * self.unit(jax.random.laplace(direction_key, image.shape, image.dtype)))

    def ascent(self, gradient: Image, point: Image, size: Any) -> Image:
        # Pixels held at a wall of the box would otherwise take the same places at every step.
        free = jnp.where(gradient > 0, point < 1, point > 0)
        return size * self.sparse_direction(jnp.where(free, gradient, 0), jnp.ceil(size / self.PIXEL_STEP))

    def sparse_direction(self, gradient: Image, count: jax.Array) -> Image:
        """Returns the signs of the gradient's `count` largest entries, and of any tied with them, scaled to norm 1."""
        magnitudes = jnp.abs(gradient)
        signs = jnp.where(magnitudes >= kth_largest(magnitudes, count), jnp.sign(gradient), 0)
        return signs / _nonzero(self.norm(signs))

    def project(self, point: Image, image: Image) -> Image:
        """Projects exactly, by soft thresholding with each pixel's move capped by the box (Proposition 3.1)."""
        delta = point - image
        wanted, room = jnp.abs(delta), jnp.where(delta > 0, 1 - image, image)

        def moves(threshold: jax.Array) -> Image:
            return jnp.clip(wanted - threshold, 0, room)

        threshold = least_float(lambda threshold: moves(threshold).sum() <= self.eps)
        return displace(image, jnp.sign(delta) * moves(threshold))


THREATS: dict[str, type[ThreatModel]] = {"linf": Linf, "l2": L2, "l1": L1}


def require_norm(threat: ThreatModel, norms: Collection[str], subject: str) -> None:
    """Raises unless the threat's norm is among `norms`, those for which `subject` (an attack or suite) has a rule."""
    if threat.name not in norms:
        raise UserError(
            f"{subject} has no rule for the norm {threat.name!r}, only for: {', '.join(norms)}.\n"
            "Choose one of those norms, or another attack."
        )


def displace(image: Image, delta: Image) -> Image:
    """Returns `image + delta`, clipped to [0, 1] and rounded towards `image`.

    Rounding to nearest can add up, over thousands of pixels, to a point outside a small L1 or L2 ball.
    """
    point = jnp.clip(image + delta, 0, 1)
    bits = jax.lax.bitcast_convert_type(point, jnp.int32)
    one_back = jax.lax.bitcast_convert_type(bits + jnp.where(delta > 0, -1, 1).astype(jnp.int32), jnp.float32)
    return jnp.where(jnp.abs(point - image) > jnp.abs(delta), one_back, point)


def _nonzero(divisor: jax.Array) -> jax.Array:
    return jnp.where(divisor == 0, 1, divisor)


def threat_model(norm: str, eps: Any, *, called: str = "eps") -> ThreatModel:
    """Returns the threat model of a user's norm and radius, or raises if either is not valid.

    The radius may be traced, or text such as "8/255". `called` is its name in error messages.
    """
    if norm not in THREATS:
        raise unknown("norm", norm, THREATS)
    if isinstance(eps, jax.core.Tracer):
        return THREATS[norm](eps)
    try:
        radius = float(Fraction(eps) if isinstance(eps, str) else eps)
    except (TypeError, ValueError, ZeroDivisionError):
        radius = math.nan
    if not 0 <= radius < math.inf:
        raise UserError(f"{called} is {eps!r}, but a radius is a number of at least 0, such as 0.5 or 8/255.")
    if norm == "linf" and radius >= 1:
        raise UserError(
            f"{called} is {radius:g}, but pixels lie in [0, 1], so that Linf radius allows any image at all.\n"
            f"Did you mean {radius:g}/255?"
        )
    return THREATS[norm](radius)


def format_radius(norm: str, eps: float) -> str:
    """Writes a radius in 255ths only where that is exact, so that 8/255 and 0.031 never look alike."""
    levels = round(eps * 255, 1)
    in_levels = norm == "linf" and abs(eps * 255 - levels) < 1e-9 and eps != round(eps, 4)
    return f"{levels:g}/255" if in_levels else f"{eps:.10g}"
