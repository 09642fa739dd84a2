"""The L1 ball."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from arobust.attacks.threats.base import Image, NormBall, displace, nonzero
from arobust.attacks.thresholds import kth_largest, least_float


class L1(NormBall):
    """Allows changes whose absolute values sum to at most `eps`.

    It follows Croce and Hein, "Mind the Box: l1-APGD for Sparse Adversarial Attacks on Image Classifiers" (2021).
    """

    name, title, default_eps, order = "l1", "L1", 40.0, 1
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
        return signs / nonzero(self.norm(signs))

    def project(self, point: Image, image: Image) -> Image:
        """Projects exactly, by soft thresholding with each pixel's move capped by the box (Proposition 3.1)."""
        delta = point - image
        wanted, room = jnp.abs(delta), jnp.where(delta > 0, 1 - image, image)

        def moves(threshold: jax.Array) -> Image:
            return jnp.clip(wanted - threshold, 0, room)

        threshold = least_float(lambda threshold: moves(threshold).sum() <= self.eps)
        return displace(image, jnp.sign(delta) * moves(threshold))
