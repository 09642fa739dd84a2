"""Rotations with shifts: Engstrom et al., "Exploring the Landscape of Spatial Robustness" (2019)."""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from arobust.attacks.threats import bilinear
from arobust.attacks.threats.base import Image, ParametricThreat

_POSES = np.array(list(itertools.product(np.linspace(-1, 1, 31), np.linspace(-1, 1, 5), np.linspace(-1, 1, 5))))


class Rotation(ParametricThreat):
    """Turns the image counter-clockwise by up to `eps` degrees, and then shifts it. Black fills the gaps.

    The parameters are the angle, and the shifts right and down in pixels: up to `eps` / 10 at 32 px, and in proportion
    at other sizes. As in the authors' code, the turn and the shift each resample the image.
    """

    name, title, default_eps, eps_unit = "rotation", "Rotation", 30.0, "degrees"
    grid = _POSES[np.argsort(-np.abs(_POSES) @ [1, 0.5, 0.5], kind="stable")]  # The extreme poses break the most.

    def limits(self, shape: tuple[int, ...]) -> Any:
        return self.eps * np.array([1, shape[1] / 320, shape[0] / 320], np.float32)

    def apply(self, parameters: jax.Array, image: Image) -> Image:
        (height, width, _), (angle, right, down) = image.shape, parameters
        # The turned image is needed only at the whole pixels from which the shift reads.
        rows = jnp.arange(height + 1, dtype=jnp.float32)[:, None] - jnp.ceil(down) - (height - 1) / 2
        columns = jnp.arange(width + 1, dtype=jnp.float32) - jnp.ceil(right) - (width - 1) / 2
        cos, sin = jnp.cos(jnp.radians(angle)), jnp.sin(jnp.radians(angle))
        turned = bilinear.sample(
            image, cos * rows + sin * columns + (height - 1) / 2, cos * columns - sin * rows + (width - 1) / 2
        )
        lowered = turned[:-1] + (jnp.ceil(down) - down) * (turned[1:] - turned[:-1])
        return jnp.clip(lowered[:, :-1] + (jnp.ceil(right) - right) * (lowered[:, 1:] - lowered[:, :-1]), 0, 1)

    def redraw(self, parameters: np.ndarray, image: np.ndarray) -> np.ndarray:
        from scipy import ndimage

        angle, right, down = parameters
        border = math.ceil(max(abs(right), abs(down))) + 1
        padded = np.pad(image, [(border, border), (border, border), (0, 0)])
        turned = ndimage.rotate(padded, angle, reshape=False, order=1, mode="grid-constant")
        return ndimage.shift(turned, (down, right, 0), order=1, mode="grid-constant")[border:-border, border:-border]

    @classmethod
    def refusal(cls, eps: float) -> str:
        return "" if eps <= 180 else "a turn either way is at most 180 degrees.\nThe usual radius is 30."
