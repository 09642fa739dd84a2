"""Attacks a batch in pieces on a CPU, so that each piece's activations stay in the cache."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from arobust.adapters import jax_models
from arobust.attacks.base import Trial
from arobust.runtime import devices, tuning

_PIECE_PIXELS = 32 * 32 * 32
_LEAST_PIECE_IMAGES = 4  # with fewer, the time goes on reading the weights
_ROUNDING = 1e-3  # as a share of the differences between the images' logits

Tree = TypeVar("Tree")


def count_pieces(shape: tuple[int, ...], mesh: Mesh) -> int:
    """Returns into how many equal parts a batch of this shape is split for the attack. Only a CPU splits it."""
    if not devices.is_cpu(mesh):
        return 1
    per_device = shape[0] // mesh.size
    most = max(per_device // max(_PIECE_PIXELS // (shape[1] * shape[2]), _LEAST_PIECE_IMAGES), 1)
    return max(pieces for pieces in range(1, most + 1) if per_device % pieces == 0)


def deal(batch: Tree, pieces: int) -> Tree:
    """Splits a batch along a new first axis. Example i goes to piece i % `pieces`, so each piece spans all devices."""
    return jax.tree.map(lambda array: array.reshape(-1, pieces, *array.shape[1:]).swapaxes(0, 1), batch)


def _join(dealt: Tree) -> Tree:
    return jax.tree.map(lambda array: array.swapaxes(0, 1).reshape(-1, *array.shape[2:]), dealt)


def in_pieces(attack: Callable[[Trial], Tree], trials: Trial, pieces: int) -> Tree:
    """Calls `attack` on `pieces` parts of the batch in turn, and joins the results in the batch's order."""
    return attack(trials) if pieces == 1 else _join(jax.lax.map(attack, deal(trials, pieces)))


def in_threads(attack: jax.stages.Wrapped, shared: tuple, trials: Trial, pieces: int) -> jax.Array:
    """Does what `in_pieces` does for `attack(*shared, trials)`, outside `jit` and with the pieces side by side.

    That keeps the cores busier than one program does, whose small operations wait for each other.
    """
    parts = [Trial(*part) for part in zip(*deal(trials, pieces), strict=True)]
    compiled = attack.lower(*shared, parts[0]).compile()  # here, since JAX's settings belong to a thread
    with ThreadPoolExecutor(min(tuning.usable_cores(), pieces)) as pool:
        return _join(jnp.stack(list(pool.map(lambda part: compiled(*shared, part).block_until_ready(), parts))))


def treats_images_apart(classifier: Any, images: jax.Array, pieces: int) -> bool:
    """Returns whether the pieces get the logits that the whole batch does, as they would not under batch statistics."""
    try:
        if jax_models.calls_python(classifier, images.shape):  # Callbacks from several threads can deadlock.
            return False
        whole = np.asarray(_logits(classifier, images))
        parts = _join(np.stack([_logits(classifier, part) for part in deal(images, pieces)]))
    except Exception:  # The model takes one batch size only, or reads a value that is being traced.
        return False
    return parts.shape == whole.shape and bool(np.abs(parts - whole).max() < _ROUNDING * np.ptp(whole, axis=0).max())


@jax.jit
def _logits(classifier: Any, images: jax.Array) -> jax.Array:
    return classifier(images).astype(jnp.float32)
