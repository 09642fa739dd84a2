"""Attacks a batch in microbatches on a CPU, so that each microbatch's activations stay in the cache."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from arobust.adapters import jax_classifier
from arobust.runtime import devices, tuning

_MICROBATCH_PIXELS = 32 * 32 * 32
_LEAST_MICROBATCH_IMAGES = 4  # with fewer, the time goes on reading the weights
_ROUNDING = 1e-3  # as a share of the differences between the images' logits

Tree = TypeVar("Tree")


def count_microbatches(shape: tuple[int, ...], mesh: Mesh) -> int:
    """Returns into how many equal parts a batch of this shape is split for the attack. Only a CPU splits it."""
    if not devices.is_cpu(mesh):
        return 1
    per_device = shape[0] // mesh.size
    most = max(per_device // max(_MICROBATCH_PIXELS // (shape[1] * shape[2]), _LEAST_MICROBATCH_IMAGES), 1)
    return max(count for count in range(1, most + 1) if per_device % count == 0)


def deal(batch: Tree, count: int) -> Tree:
    """Splits a batch along a new first axis. Example i goes to part i % `count`, so each part spans all devices."""
    return jax.tree.map(lambda array: array.reshape(-1, count, *array.shape[1:]).swapaxes(0, 1), batch)


def _join(dealt: Tree) -> Tree:
    return jax.tree.map(lambda array: array.swapaxes(0, 1).reshape(-1, *array.shape[2:]), dealt)


def in_microbatches(attack: Callable[[Any], Tree], batch: Any, count: int) -> Tree:
    """Calls `attack` on `count` parts of the batch in turn, and joins the results in the batch's order."""
    return attack(batch) if count == 1 else _join(jax.lax.map(attack, deal(batch, count)))


def in_threads(attack: jax.stages.Wrapped, shared: tuple, batch: Any, count: int) -> jax.Array:
    """Does what `in_microbatches` does for `attack(*shared, batch)`, outside `jit` and with the parts side by side.

    That keeps the cores busier than one program does, whose small operations wait for each other.
    """
    leaves, structure = jax.tree.flatten(deal(batch, count))
    parts = [jax.tree.unflatten(structure, part) for part in zip(*leaves, strict=True)]
    compiled = attack.lower(*shared, parts[0]).compile()  # here, since JAX's settings belong to a thread
    with ThreadPoolExecutor(min(tuning.usable_cores(), count)) as pool:
        return _join(jnp.stack(list(pool.map(lambda part: compiled(*shared, part).block_until_ready(), parts))))


def treats_images_apart(classifier: Any, images: jax.Array, count: int) -> bool:
    """Returns whether microbatches get the same logits as the whole batch. Under batch statistics they do not."""
    try:
        if jax_classifier.calls_python(classifier, images.shape):  # Callbacks from several threads can deadlock.
            return False
        whole = np.asarray(_logits(classifier, images))
        parts = _join(np.stack([_logits(classifier, part) for part in deal(images, count)]))
    except Exception:  # The model takes one batch size only, or reads a value that is being traced.
        return False
    return parts.shape == whole.shape and bool(np.abs(parts - whole).max() < _ROUNDING * np.ptp(whole, axis=0).max())


@jax.jit
def _logits(classifier: Any, images: jax.Array) -> jax.Array:
    return classifier(images).astype(jnp.float32)
