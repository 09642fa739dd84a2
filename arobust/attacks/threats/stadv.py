"""StAdv's flows (Xiao et al., 2018), with the bound of Laidlaw and Feizi, "Functional Adversarial Attacks" (2019)."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from arobust.attacks.threats import bilinear
from arobust.attacks.threats.base import Image, ParametricThreat


class StAdv(ParametricThreat):
    """Lets each pixel take its colour from a place nearby, which is at most `eps` away along each axis.

    The parameters are that flow, by (row, column, right or down), in units in which the image is 2 wide and 2 high.
    """

    name, title, default_eps = "stadv", "StAdv", 0.05

    def limits(self, shape: tuple[int, ...]) -> Any:
        return self.eps * np.ones((*shape[:2], 2), np.float32)

    def apply(self, parameters: jax.Array, image: Image) -> Image:
        height, width, _ = image.shape
        rows = jnp.arange(height, dtype=jnp.float32)[:, None] + parameters[..., 1] * height / 2
        columns = jnp.arange(width, dtype=jnp.float32) + parameters[..., 0] * width / 2
        return jnp.clip(bilinear.sample(image, rows.clip(-0.5, height - 0.5), columns.clip(-0.5, width - 0.5)), 0, 1)

    def redraw(self, parameters: np.ndarray, image: np.ndarray) -> np.ndarray:
        sides = np.array(image.shape[:2])[:, None, None]
        centres = (2 * np.indices(image.shape[:2]) + 1) / sides - 1
        sources = np.clip(centres + np.moveaxis(parameters[..., ::-1], -1, 0), -1, 1)
        return bilinear.sample_with_scipy(image, *((sources + 1) * sides - 1) / 2)

    @classmethod
    def refusal(cls, eps: float) -> str:
        return "" if eps < 1 else "a flow of 1 is half of the image, not a pixel.\nThe usual radius is 0.05."
