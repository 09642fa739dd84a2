"""The L2 ball."""

from typing import Any

import jax
import jax.numpy as jnp

from arobust.attacks.threats.base import Image, NormBall, displace


class L2(NormBall):
    """Allows a perturbation whose Euclidean length is at most `eps`."""

    name, title, default_eps, order = "l2", "L2", 1.5, 2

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
