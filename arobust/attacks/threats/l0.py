"""The L0 ball."""

from typing import Any

import jax
import jax.numpy as jnp

from arobust.attacks.threats.base import Image, NormBall
from arobust.attacks.thresholds import largest


class L0(NormBall):
    """Allows at most `eps` values to change, by any amount. It counts values, so an RGB pixel is three."""

    name, title, default_eps, order, eps_unit = "l0", "L0", 20.0, 0, "values"

    def norm(self, delta: Image) -> jax.Array:
        return jnp.where(delta != 0, jnp.float32(1), 0).sum()

    def sample(self, key: jax.Array, image: Image) -> Image:
        chances = jax.random.uniform(key, image.shape, image.dtype, -1, 1)
        return jnp.where(largest(jnp.abs(chances), self.eps), (chances > 0).astype(image.dtype), image)

    def ascent(self, gradient: Image, point: Image, size: Any) -> Image:
        to_wall = jnp.where(gradient > 0, 1 - point, -point)
        return jnp.where(largest(gradient * to_wall, jnp.ceil(size)), to_wall, 0)

    def project(self, point: Image, image: Image) -> Image:
        clipped = jnp.clip(point, 0, 1)
        # Keeping a value brings the result this much nearer to `point`, in squared distance.
        gains = (clipped - image) * (2 * point - clipped - image)
        return jnp.where(largest(gains, self.eps), clipped, image)

    def contains(self, point: Image, image: Image) -> jax.Array:
        return super().contains(point, image) & (self.norm(point - image) <= self.eps)

    @classmethod
    def refusal(cls, eps: float) -> str:
        return "" if eps.is_integer() else "an L0 radius counts the values that may change.\nGive a whole number."
