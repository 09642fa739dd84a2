"""Recognises a network's computation by what it does, since its code and library versions may change harmlessly.

A signature is the logits and input gradients on a few fixed images. Editing the forward pass changes them, even if
the weights stay the same. Another JAX version or device changes them only by rounding, which is tolerated.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from arobust.adapters import jax_models, mistakes, modules
from arobust.adapters.pytorch import TorchClassifier
from arobust.adapters.pytorch_network import unwrap
from arobust.runs.evaluation_folder import Signature
from arobust.runtime import devices

# How much noise each image gets. Noise moves pixels off the 8-bit grid, where rounding would go unseen.
_NOISE = np.concatenate([np.zeros(4), np.geomspace(1 / 255, 0.25, 20)])
_BATCH = 4  # Fixed, so that a signature does not depend on eval.batch_size.
_GRADIENT_SUMS = 32  # A gradient is stored as this many sums of its entries, with random factors.
_LOGIT_TOLERANCE = 2e-4
_GRADIENT_TOLERANCE = 5e-2  # Rounding flips ReLUs, which moves a deep network's gradient by up to 1e-2.


def choose_images(images: Any) -> np.ndarray:
    """Returns the test images for a new signature, as uint8. They are spread evenly, since test sets may be sorted."""
    places = np.linspace(0, images.shape[0] - 1, len(_NOISE)).round().astype(int)
    return np.rint(255 * np.asarray(images[places], np.float32)).astype(np.uint8)


class Signer:
    """Takes and checks the signatures of one network, with a program that is compiled for it alone."""

    def __init__(self, model: Any, *, randomised: bool = False) -> None:
        """With `randomised`, a function is called with a fixed key. A module's random draws are fixed in any case."""
        self._model, self._takes_key = model, randomised and not isinstance(model, nnx.Module)

    def with_weights(self, weights: dict[str, np.ndarray]) -> "Signer":
        """Returns the signer of the same NNX module with other weights."""
        return Signer(modules.with_weights(self._model, jax.device_put(weights)))

    def can_check(self, suite: str) -> bool:
        """Returns whether a signature from that suite is comparable. A function takes a key under `rand` alone."""
        return isinstance(self._model, nnx.Module) or self._takes_key == (suite == "rand")

    @functools.cached_property
    def _respond(self) -> Callable[[np.ndarray, bool], tuple[Any, ...]]:
        """Holds the function from a batch of images, and whether to take gradients, to logits and gradients."""
        if (module := unwrap(self._model)) is not None:
            return functools.partial(_respond_in_pytorch, TorchClassifier(module))
        classifier = (jax_models.with_fixed_key if self._takes_key else jax_models.for_evaluation)(self._model)
        # The decorator makes a new function, for which `jit` has no programs from before an edit.
        respond = jax.default_matmul_precision("highest")(_respond)
        options = devices.compiler_options(devices.data_mesh())
        return functools.partial(jax.jit(respond, static_argnums=2, compiler_options=options), classifier)

    def sign(self, images: np.ndarray, *, with_gradients: bool) -> Signature:
        """Returns the signature on these images. An evaluation with no attack takes no gradients, as none may exist."""
        # RandomState, since NumPy promises that its numbers will never change.
        noise = np.random.RandomState(0).uniform(-1, 1, images.shape) * _NOISE[:, None, None, None]
        points = (1 - np.abs(1 - np.abs(images / 255 + noise))).astype(np.float32)  # Reflected, as clipping makes ties.
        with mistakes.explained_gradient():
            parts = [self._respond(part, with_gradients) for part in np.split(points, len(points) // _BATCH)]
        logits, gradients = (np.concatenate(field) for field in zip(*parts, strict=True))
        # At the images without noise, flat regions give ties in pooling that libraries break differently.
        flat = gradients.reshape(len(points), -1)[_NOISE > 0] * _factors(images[0].size)
        sums = np.stack([flat[:, start::_GRADIENT_SUMS].sum(1) for start in range(_GRADIENT_SUMS)], axis=1)
        return Signature(images, logits, sums if with_gradients else sums[:0])

    def matches(self, stored: Signature) -> bool:
        """Returns whether the network still computes what it did when `stored` was taken."""
        found = self.sign(stored.images, with_gradients=len(stored.gradients) > 0)
        return _agree(found.logits, stored.logits, _LOGIT_TOLERANCE) and _agree(
            found.gradients, stored.gradients, _GRADIENT_TOLERANCE
        )


def _respond(classifier: modules.Classifier, points: jax.Array, with_gradients: bool) -> tuple[jax.Array, ...]:
    def score(points: jax.Array) -> tuple[jax.Array, jax.Array]:
        logits = classifier(points).astype(jnp.float32)
        return (jnp.where(jnp.isfinite(logits), logits, 0) * _factors(logits.shape[1])).sum(), logits

    if not with_gradients:
        return score(points)[1], jnp.zeros_like(points)
    gradients, logits = jax.grad(score, has_aux=True)(points)
    return logits, gradients


def _respond_in_pytorch(
    classifier: TorchClassifier, points: np.ndarray, with_gradients: bool
) -> tuple[np.ndarray, ...]:
    with classifier.seeded(0), classifier.at_highest():
        if not with_gradients:
            return classifier.logits(points), np.zeros_like(points)
        logits, pull_back = classifier.logits_and_pull_back(points)
        return logits, pull_back(np.isfinite(logits) * _factors(logits.shape[1]))


def _factors(count: int) -> np.ndarray:
    """Returns fixed factors of mixed sign and size, so that no change cancels out in a sum."""
    return np.random.RandomState(1).standard_normal(count).astype(np.float32)


def _agree(first: np.ndarray, second: np.ndarray, tolerance: float) -> bool:
    """Compares two arrays row by row, by relative error. Non-finite entries must be in the same places."""
    if first.shape != second.shape or not np.array_equal(np.isfinite(first), np.isfinite(second)):
        return False
    first, second = (np.where(np.isfinite(array), array, 0).astype(np.float64) for array in (first, second))
    sizes = np.linalg.norm(second, axis=1)
    # A row near zero is mostly rounding, so it is measured against the others.
    allowed = tolerance * np.maximum(sizes, 0.1 * sizes.max(initial=0))
    return bool((np.linalg.norm(first - second, axis=1) <= allowed).all())
