"""Defines the two kinds of threat: a norm ball around the image, and a change that parameters describe."""

import abc
import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from arobust.attacks import noise
from arobust.attacks.pytrees import pytree

Image = Float[Array, "height width channels"]
Pixels = Float[Array, "*pixels"]  # an image in any shape, where each value is treated alone

# How far past the radius float32 rounding may carry a point that is still accepted.
RELATIVE_SLACK = 1e-5
ABSOLUTE_SLACK = 1e-7


@dataclasses.dataclass(frozen=True)
class Threat(abc.ABC):
    """A threat says what an attacker may do to one image. A subclass is a pytree, without a decorator."""

    eps: Any  # the radius, which may be traced
    name: ClassVar[str]  # its name in configs and columns, such as "linf"
    title: ClassVar[str]  # its name in reports, such as "Linf"
    default_eps: ClassVar[float]  # the default of `eval.eps.<name>`, for 32 px images
    eps_unit: ClassVar[str] = ""  # what the radius counts, if that is not pixel values from 0 to 1

    def __init_subclass__(cls) -> None:
        pytree(cls)

    @classmethod
    def refusal(cls, eps: float) -> str:
        """Says why a user cannot mean this radius, or returns nothing if they can."""
        return ""

    @classmethod
    def format(cls, eps: float) -> str:
        """Writes a radius for a table."""
        return f"{eps:.10g} {cls.eps_unit}".rstrip()


class NormBall(Threat):
    """A point is feasible if it lies within `eps` of the image (in the ball) and its pixels in [0, 1] (in the box)."""

    order: ClassVar[float]  # the p of the Lp norm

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
        """Returns a feasible point near `point`. In Linf, L1 and L0 it is the nearest."""

    def contains(self, point: Image, image: Image) -> jax.Array:
        """Returns whether `point` is feasible, allowing for float32 rounding. A point with NaNs is not."""
        return in_box(point) & (self.norm(point - image) <= with_slack(self.eps))

    def unit(self, direction: Image) -> Image:
        """Scales `direction` to norm 1. Zero stays zero."""
        # Dividing by the peak first keeps the squares of a tiny gradient from underflowing.
        direction = direction / nonzero(jnp.abs(direction).max())
        return direction / nonzero(self.norm(direction))

    def shrink(self, point: Image, image: Image) -> Image:
        """Moves `point` straight towards `image` until it is in the ball, then clips it to the box."""
        delta = point - image
        return displace(image, delta * jnp.minimum(1, self.eps / nonzero(self.norm(delta))))

    def measure(self, point: np.ndarray, image: np.ndarray) -> float:
        """Returns the distance in float64 and NumPy, so that a mistake in the attacks' geometry cannot hide itself."""
        return float(np.linalg.norm((point.astype(float) - image).ravel(), self.order))


class ParametricThreat(Threat):
    """A point is feasible if it is rendered from parameters that are within their limits. Zeros change nothing.

    The pixels alone cannot prove that, so the parameters are stored too.
    """

    # If it is set, attacks try exactly these parameters, given as shares of their limits, and need no gradient.
    grid: ClassVar[np.ndarray | None] = None

    @abc.abstractmethod
    def limits(self, shape: tuple[int, ...]) -> Any:
        """Returns each parameter's largest magnitude, for an image of this shape. It multiplies NumPy by `eps`."""

    @abc.abstractmethod
    def apply(self, parameters: jax.Array, image: Image) -> Image:
        """Returns the changed image, in [0, 1]. Attacks differentiate it."""

    @abc.abstractmethod
    def redraw(self, parameters: np.ndarray, image: np.ndarray) -> np.ndarray:
        """Does what `apply` does, for `verify`: in float64 and NumPy, and without sharing its code."""

    def random_signs(self, key: jax.Array, draw: Any, image: Image) -> jax.Array:
        """Returns -1 or 1 for each parameter, or 0 for one that cannot change this image."""
        return jnp.sign(noise.uniform(key, draw, self.limits(image.shape).shape))

    def allows(self, parameters: Any, shape: tuple[int, ...]) -> Any:
        """Returns whether every parameter is within its limit, allowing for float32 rounding."""
        return (abs(parameters) <= with_slack(self.limits(shape))).all()


def in_box(point: Image) -> jax.Array:
    """Returns whether every value lies in [0, 1]. A NaN does not."""
    return jnp.abs(point - jnp.clip(point, 0, 1)).sum() == 0  # faster than reducing bools


def with_slack(eps: Any) -> Any:
    """Returns the largest size that counts as within this radius."""
    return eps * (1 + RELATIVE_SLACK) + ABSOLUTE_SLACK


def displace(image: Image, delta: Image) -> Image:
    """Returns `image + delta`, clipped to [0, 1] and rounded towards `image`.

    Rounding to nearest can add up, over thousands of pixels, to a point outside a small L1 or L2 ball.
    """
    point = jnp.clip(image + delta, 0, 1)
    bits = jax.lax.bitcast_convert_type(point, jnp.int32)
    one_back = jax.lax.bitcast_convert_type(bits + jnp.where(delta > 0, -1, 1).astype(jnp.int32), jnp.float32)
    return jnp.where(jnp.abs(point - image) > jnp.abs(delta), one_back, point)


def nonzero(divisor: jax.Array) -> jax.Array:
    """Returns the divisor, or 1 in place of 0."""
    return jnp.where(divisor == 0, 1, divisor)
