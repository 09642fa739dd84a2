"""Builds small digit classifiers whose gradients mislead an attack, each in its own way, and honest ones.

All are one function with different parameters, so they share their compiled programs. They need no outside data.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from sklearn import datasets, neural_network

RADII = {"linf": 0.08, "l2": 0.45, "l1": 1.3}
EXAMPLES = 128
_TRAINING_EXAMPLES = 1297
_HIDDEN_UNITS = 32


class Flaws(NamedTuple):
    """Says how a network differs from the honest tanh network that was trained. The defaults change nothing.

    Attributes:
        steepness: Multiplies the input of tanh.
        levels: Rounds pixels to this many steps, with the gradient passed straight through. 0 leaves them alone.
        ripple: The height of a fine zigzag that is added to each pixel value.
        floor: Darker pixel values are raised to this one, and so have no gradient.
        ceiling: Brighter ones are lowered to this one.
        clamped_rows: How many rows, from the top, the floor and the ceiling apply to.
        visible_units: Only this many hidden units pass any gradient back.
        true_gradient: Multiplies the gradient.
        false_gradient: Adds this much of an unrelated linear model's gradient.
        flawed_examples: How many of the images, counted from the last, get these flaws.
    """

    steepness: float = 1
    levels: float = 0
    ripple: float = 0
    floor: float = -1
    ceiling: float = 2
    clamped_rows: float = 8
    visible_units: float = _HIDDEN_UNITS
    true_gradient: float = 1
    false_gradient: float = 0
    flawed_examples: float = EXAMPLES


_ROUNDED = Flaws(levels=32, true_gradient=0, false_gradient=0.001)

HONEST = {
    "as trained": Flaws(),
    "tanh(2x)": Flaws(steepness=2),
}
HARD = {
    "tanh(20x)": Flaws(steepness=20),
    "tanh(50x)": Flaws(steepness=50),
    "tanh(50x) on 32 images": Flaws(steepness=50, flawed_examples=32),
    "rounding, small false gradient, on 96 images": _ROUNDED._replace(flawed_examples=96),
    "rounding, small false gradient, on 8 images": _ROUNDED._replace(flawed_examples=8),
    "rounding, large false gradient": _ROUNDED._replace(false_gradient=1),
    "reversed gradient": Flaws(true_gradient=-1),
    "ripple": Flaws(ripple=0.02),
    "gradient of a quarter of the units": Flaws(visible_units=_HIDDEN_UNITS / 4),
}
DEAD_ZONES = {
    "floor at 0.07": Flaws(floor=0.07),
    "floor at 0.07 in half of the rows": Flaws(floor=0.07, clamped_rows=4),
    "ceiling at 0.93": Flaws(ceiling=0.93),
    "floor at 0.2, ceiling at 0.8": Flaws(floor=0.2, ceiling=0.8),
}


def _network(weights: list[jax.Array], flaws: Flaws, images: jax.Array) -> jax.Array:
    """The flaws act on images whose left column is white. No radius in `RADII` can change which those are."""
    kernel, bias, head, head_bias, decoy = weights
    is_flawed = images[:, :, 0].mean(axis=(1, 2))[:, None] > 0.5
    own = jax.tree.map(functools.partial(jnp.where, is_flawed), flaws, Flaws())
    pixels = images[:, :, 1:].reshape(len(images), -1)
    rows = jnp.arange(8).repeat(7)
    pixels = jnp.where(rows < own.clamped_rows, jnp.clip(pixels, own.floor, own.ceiling), pixels)
    rounded = jnp.where(own.levels > 0, jnp.round(pixels * own.levels) / jnp.maximum(own.levels, 1), pixels)
    seen = _with_gradient_of(pixels, rounded) + own.ripple * jnp.abs(pixels * 333 - jnp.round(pixels * 333))
    hidden = jnp.tanh(own.steepness * (seen @ kernel + bias))
    hidden = _with_gradient_of(hidden * (jnp.arange(_HIDDEN_UNITS) < own.visible_units), hidden)
    logits = hidden @ head + head_bias
    return _with_gradient_of(own.true_gradient * logits + own.false_gradient * (pixels @ decoy), logits)


def _with_gradient_of(surrogate: jax.Array, value: jax.Array) -> jax.Array:
    return jax.lax.stop_gradient(value) + (surrogate - jax.lax.stop_gradient(surrogate))


@functools.cache
def _trained() -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
    """Returns the honest network's weights, and test images and labels that it was not trained on."""
    digits = datasets.load_digits()
    images = digits.images[..., None] / 16
    pixels = images[:, :, 1:].reshape(len(images), -1)
    network = neural_network.MLPClassifier(
        (_HIDDEN_UNITS,), "tanh", alpha=0.1, learning_rate_init=0.01, tol=1e-3, random_state=0
    ).fit(pixels[:_TRAINING_EXAMPLES], digits.target[:_TRAINING_EXAMPLES])
    (kernel, head), (bias, head_bias) = network.coefs_, network.intercepts_
    decoy = np.random.default_rng(0).standard_normal((len(kernel), 10))
    weights = [array.astype(np.float32) for array in (kernel, bias, head, head_bias, decoy)]
    return weights, images[-EXAMPLES:].astype(np.float32), digits.target[-EXAMPLES:]


def build(flaws: Flaws) -> tuple[Partial, np.ndarray, np.ndarray]:
    """Returns the classifier with these flaws, its test images and their labels."""
    weights, images, labels = _trained()
    images = images.copy()
    images[:, :, 0] = (np.arange(EXAMPLES) >= EXAMPLES - flaws.flawed_examples)[:, None, None]
    return Partial(_network, weights, jax.tree.map(np.float32, flaws)), images, labels
