"""ReColorAdv's changes of colour: Laidlaw and Feizi, "Functional Adversarial Attacks" (2019)."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from arobust.attacks import noise
from arobust.attacks.threats.base import Image, ParametricThreat
from arobust.errors import UserError

_NODES = (16, 32, 32)  # along L, u and v
_TO_XYZ = np.array([[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]])
_WHITE = 0.1978, 0.4683  # its u' and v'
_KAPPA = (29 / 3) ** 3  # the slope of L near black
# A colour's place in the unit cube is Luv / span + centre.
_SPAN, _CENTRE = np.array([[100, 200, 200], [0, 0.5, 0.5]], np.float32)


class Recolor(ParametricThreat):
    """Moves each colour in CIELUV, so that equal colours stay equal. L, u and v are scaled to a unit cube.

    The parameters are the moves at the nodes of a grid on that cube, each at most `eps`. The authors interpolate the
    nodes' new colours instead, which changes a colour outside the cube, such as pure red, even without an attack.
    """

    name, title, default_eps = "recolor", "ReColorAdv", 0.06

    def limits(self, shape: tuple[int, ...]) -> Any:
        if shape[-1] != 3:
            raise UserError(f"{self.name} needs RGB images, and these have {shape[-1]} channel(s). Leave it out.")
        return self.eps * np.ones((*_NODES, 3), np.float32)

    def apply(self, parameters: jax.Array, image: Image) -> Image:
        nodes, weights = _corners(luv := to_luv(image))
        moves = (weights[..., None] * jnp.take(parameters.reshape(-1, 3), nodes, axis=0, mode="clip")).sum(0)
        return _to_rgb(luv + _SPAN * moves)

    def random_signs(self, key: jax.Array, draw: Any, image: Image) -> jax.Array:
        # Few nodes are used, and with zeros at the others the stored parameters compress well.
        is_used = jnp.zeros(np.prod(_NODES), jnp.float32).at[_corners(to_luv(image))[0]].set(1)
        return jnp.sign(noise.uniform(key, draw, (*_NODES, 3))) * is_used.reshape(*_NODES, 1)

    def redraw(self, parameters: np.ndarray, image: np.ndarray) -> np.ndarray:
        from scipy import interpolate

        xyz = np.where(image <= 0.04045, image / 12.92, ((image + 0.055) / 1.055) ** 2.4) @ _TO_XYZ.T
        lightness = np.where(xyz[..., 1:2] <= 8 / _KAPPA, _KAPPA * xyz[..., 1:2], 116 * np.cbrt(xyz[..., 1:2]) - 16)
        chroma = xyz[..., :2] * [4, 9] / np.maximum(xyz @ [1, 15, 3], 1e-12)[..., None]
        colours = np.dstack([lightness, 13 * lightness * (chroma - _WHITE)]) / _SPAN + _CENTRE
        colours += interpolate.interpn([np.linspace(0, 1, count) for count in _NODES], parameters, colours.clip(0, 1))
        lightness, *uv = np.moveaxis((colours - _CENTRE) * _SPAN, -1, 0)
        u, v = (each / (13 * np.maximum(lightness, 1e-4)) + white for each, white in zip(uv, _WHITE, strict=True))
        y = np.where(lightness <= 8, np.maximum(lightness, 0) / _KAPPA, ((lightness + 16) / 116) ** 3)
        xyz = np.dstack([9 * u, 4 * v, 12 - 3 * u - 20 * v]) * (y / (4 * np.where(v == 0, 1, v)))[..., None]
        linear = np.linalg.solve(_TO_XYZ, xyz.clip(0, 1.1)[..., None])[..., 0].clip(0, 1)
        return np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)

    @classmethod
    def refusal(cls, eps: float) -> str:
        return "" if eps < 1 else "a move of 1 spans all colours.\nThe usual radius is 0.06."


def to_luv(image: Image) -> Image:
    """Converts sRGB to CIELUV."""
    x, y, z = _times(_TO_XYZ, *jnp.unstack(jnp.where(image <= 0.04045, image / 12.92, _expanded(image)), axis=-1))
    lightness, total = jnp.where(y <= 8 / _KAPPA, _KAPPA * y, 116 * jnp.cbrt(y) - 16), (x + 15 * y + 3 * z).clip(1e-12)
    u, v = 13 * lightness * (4 * x / total - _WHITE[0]), 13 * lightness * (9 * y / total - _WHITE[1])
    return jnp.stack([lightness, u, v], axis=-1)


def _expanded(image: Image) -> Image:
    return ((image + 0.055) / 1.055) ** 2.4


def _to_rgb(luv: Image) -> Image:
    """Undoes `to_luv`, and clips what is no colour. Its gradient is finite even at black."""
    lightness, u, v = jnp.unstack(luv, axis=-1)
    y = jnp.where(lightness <= 8, jnp.where(lightness < 0, 0, lightness) / _KAPPA, ((lightness + 16) / 116) ** 3)
    u, v = u / (13 * lightness.clip(1e-4)) + _WHITE[0], v / (13 * lightness.clip(1e-4)) + _WHITE[1]
    scale = y / (4 * jnp.where(v == 0, 1, v))
    xyz = (each.clip(0, 1.1) for each in (9 * u * scale, y, (12 - 3 * u - 20 * v) * scale))
    linear = jnp.stack(_times(np.linalg.inv(_TO_XYZ), *xyz), axis=-1).clip(0, 1)
    return jnp.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear.clip(0.003) ** (1 / 2.4) - 0.055).clip(0, 1)


def _times(matrix: np.ndarray, *planes: jax.Array) -> list[jax.Array]:
    """Multiplies each colour by the matrix. A matmul would lose precision on an accelerator."""
    return [a * planes[0] + b * planes[1] + c * planes[2] for a, b, c in matrix.tolist()]


def _corners(luv: Image) -> tuple[jax.Array, jax.Array]:
    """Returns, by (corner, row, column), the eight nodes around each colour and their trilinear weights."""
    last = np.array(_NODES, np.float32) - 1
    place = (luv / _SPAN + _CENTRE).clip(0, 1) * last
    offsets = np.array(list(itertools.product((0, 1), repeat=3)), np.float32)
    corners = jnp.minimum(jnp.floor(place), last - 1) + offsets[:, None, None]
    nodes = (corners * np.array([_NODES[1] * _NODES[2], _NODES[2], 1], np.float32)).sum(-1).astype(jnp.int32)
    return nodes, (1 - jnp.abs(place - corners)).prod(-1)
