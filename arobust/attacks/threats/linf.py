"""The Linf ball."""

from typing import Any

import jax
import jax.numpy as jnp

from arobust.attacks.threats.base import Image, NormBall, Pixels


class Linf(NormBall):
    """Allows each pixel value to change by at most `eps`."""

    name, title, default_eps, order = "linf", "Linf", 8 / 255, jnp.inf

    def norm(self, delta: Image) -> jax.Array:
        return jnp.abs(delta).max()

    def sample(self, key: jax.Array, image: Image) -> Image:
        return self.project(image + self.eps * jax.random.uniform(key, image.shape, image.dtype, -1, 1), image)

    def ascent(self, gradient: Image, point: Image, size: Any) -> Image:
        return size * jnp.sign(gradient)

    def project(self, point: Pixels, image: Pixels) -> Pixels:
        return jnp.clip(jnp.clip(point, image - self.eps, image + self.eps), 0, 1)

    @classmethod
    def refusal(cls, eps: float) -> str:
        allows_all = f"pixels lie in [0, 1], so that Linf radius allows any image at all.\nDid you mean {eps:g}/255?"
        return allows_all if eps >= 1 else ""

    @classmethod
    def format(cls, eps: float) -> str:
        """Writes a radius in 255ths only where that is exact, so that 8/255 and 0.031 never look alike."""
        levels = round(eps * 255, 1)
        return f"{levels:g}/255" if abs(eps * 255 - levels) < 1e-9 and eps != round(eps, 4) else super().format(eps)
