"""Recognises a network's computation by what it does, since its code and library versions may change harmlessly.

An output fingerprint is the logits and input gradients on a few fixed images. Editing the forward pass changes them,
even if the weights stay the same. Another JAX version or device changes them only by rounding, which is tolerated.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from arobust.adapters import mistakes, modules
from arobust.adapters.classifier import Classifier

BATCH = 4  # Fixed, so that a fingerprint does not depend on eval.batch_size.
LOGIT_TOLERANCE = 2e-4
GRADIENT_TOLERANCE = 5e-2  # Rounding flips ReLUs, which moves a deep network's gradient by up to 1e-2.

# How much noise each image gets. Noise moves pixels off the 8-bit grid, where rounding would go unseen.
_NOISE = np.concatenate([np.zeros(4), np.geomspace(1 / 255, 0.25, 20)])
_GRADIENT_SUMS = 32  # A gradient is stored as this many sums of its entries, with random factors.


class OutputFingerprint(NamedTuple):
    """Holds a few test images as uint8, the network's logits near them, and weighted sums of its gradients there."""

    images: np.ndarray
    logits: np.ndarray
    gradients: np.ndarray

    def matches(self, classifier: Classifier, *, exactly: bool = False) -> bool:
        """Returns whether the classifier computes what it did when this was taken; `exactly` includes its rounding."""
        _, logits, gradients = take(classifier, self.images, len(self.gradients) > 0)
        tolerances = (0, 0) if exactly else (LOGIT_TOLERANCE, GRADIENT_TOLERANCE)
        return all(map(agree, (logits, gradients), (self.logits, self.gradients), tolerances))


def choose_images(images: Any) -> np.ndarray:
    """Returns the images for a new fingerprint, as uint8. They are spread evenly, since test sets may be sorted."""
    places = np.linspace(0, images.shape[0] - 1, len(_NOISE)).round().astype(int)
    return np.rint(255 * np.asarray(images[places], np.float32)).astype(np.uint8)


def take(classifier: Classifier, images: np.ndarray, with_gradients: bool) -> OutputFingerprint:
    """Returns the fingerprint on these images. An evaluation with no attack takes no gradients, as none may exist."""
    # RandomState, since NumPy promises that its numbers will never change.
    noise = np.random.RandomState(0).uniform(-1, 1, images.shape) * _NOISE[:, None, None, None]
    points = (1 - np.abs(1 - np.abs(images / 255 + noise))).astype(np.float32)  # Reflected, as clipping makes ties.
    logits, sums = _probe(classifier, points, with_gradients)
    # At the images without noise, flat regions give ties in pooling that libraries break differently.
    return OutputFingerprint(images, logits, sums[_NOISE > 0] if with_gradients else sums)


def of_architecture(classifier: Classifier, with_gradients: bool) -> tuple[list[float], list[float]]:
    """Returns a few logits and gradient sums of an NNX module that do not depend on its weights, seed or data.

    It is given the same made-up weights and images every time.
    """
    random, weights = np.random.RandomState(0), {}
    for name, value in sorted(jax.tree.map(jnp.asarray, modules.get_weights(classifier.model)).items()):
        if jnp.issubdtype(value.dtype, jnp.integer) or value.dtype == bool:  # A random permutation or mask is undone.
            made_up = (
                np.ones(value.shape) if value.dtype == bool else np.sort(np.asarray(value), None).reshape(value.shape)
            )
        elif not jnp.issubdtype(value.dtype, jnp.floating):
            continue
        elif modules.is_norm_or_bias(name, value):  # Positive, since any of them may be a variance.
            made_up = random.uniform(0.5, 1, value.shape) * (1 if name.endswith(("scale", "var", "std")) else 0.1)
        else:
            made_up = random.standard_normal(value.shape) * (value.shape[-1] / value.size) ** 0.5
        weights[name] = jnp.asarray(np.asarray(made_up, value.dtype))
    modules.reseed(network := modules.with_weights(classifier.model, weights), jax.random.key(0))
    points = random.uniform(size=(BATCH, *classifier.shape[1:])).astype(np.float32)
    found = _probe(classifier.with_network(network), points, with_gradients)
    logits, sums = ([float(f"{x:.6g}") for x in np.where(np.isfinite(a), a, 0)[:, :3].ravel()] for a in found)
    return logits, sums


def agree(first: Any, second: Any, tolerance: float) -> bool:
    """Compares two tables row by row, by relative error. Non-finite entries must be in the same places."""
    if np.shape(first) != np.shape(second) or not np.array_equal(np.isfinite(first), np.isfinite(second)):
        return False
    first, second = (np.where(np.isfinite(array), array, 0).astype(np.float64) for array in (first, second))
    sizes = np.linalg.norm(second, axis=1)
    # A row near zero is mostly rounding, so it is measured against the others.
    allowed = tolerance * np.maximum(sizes, 0.1 * sizes.max(initial=0))
    return bool((np.linalg.norm(first - second, axis=1) <= allowed).all())


def _probe(classifier: Classifier, points: np.ndarray, with_gradients: bool) -> tuple[np.ndarray, np.ndarray]:
    """Returns the logits at `points`, and the sums of each one's gradient, or no rows of them."""
    batches = np.split(points, len(points) // BATCH)
    with mistakes.explained_gradient():
        parts = [classifier.probe(Partial(_score), batch, with_gradients) for batch in batches]
    logits = np.concatenate([part.logits for part in parts])
    if not with_gradients:
        return logits, np.zeros((0, _GRADIENT_SUMS), np.float32)
    flat = np.concatenate([part.gradient for part in parts]).reshape(len(points), -1) * _factors(points[0].size)
    return logits, np.stack([flat[:, start::_GRADIENT_SUMS].sum(1) for start in range(_GRADIENT_SUMS)], axis=1)


def _score(logits: jax.Array) -> jax.Array:
    return (jnp.where(jnp.isfinite(logits), logits, 0) * _factors(logits.shape[1])).sum(1)


def _factors(count: int) -> np.ndarray:
    """Returns fixed factors of mixed sign and size, so that no change cancels out in a sum."""
    return np.random.RandomState(1).standard_normal(count).astype(np.float32)
