"""Offers attacks as plain functions, for use in one's own training loop."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, Float

from arobust.adapters import inputs, microbatches, mistakes
from arobust.adapters.modules import LogitsFunction, as_classifier, is_built_in
from arobust.adapters.tracing import as_traced_now, cache_key_of
from arobust.attacks.base import Trial, example_keys, run_steps
from arobust.attacks.projected_gradient import Pgd
from arobust.attacks.pytrees import in_32_bits
from arobust.attacks.threats import threat_model
from arobust.errors import UserError
from arobust.kernels.loops import for_attack
from arobust.runtime import devices


def pgd(
    model: LogitsFunction,
    images: ArrayLike,
    labels: ArrayLike,
    *,
    norm: str,
    eps: Any,
    steps: Any,
    step_size: Any,
    key: jax.Array,
) -> Float[Array, "batch height width channels"]:
    """Runs PGD on the cross-entropy from a random start (Madry et al., 2018), and returns its last iterate.

    It works under `jax.jit`, where `eps`, `steps` and `step_size` may be traced. Traced values are not checked.
    Outside `jit`, each call traces the model again and compiles only if it has changed. On an accelerator, put
    the call under your own `jax.jit` or `nnx.jit`, which saves the tracing too. On a CPU it is usually faster outside,
    where it attacks parts of the batch side by side.

    Args:
        model: An NNX module, or any JAX function from images to logits. A module is attacked in evaluation mode and
            is left unchanged.
        images: Floats in [0, 1], of shape (batch, height, width, channels).
        labels: One integer class for each image, of shape (batch,) or (batch, 1).
        norm: "linf", "l2" or "l1". In L1 the steps are sparse and the projection is exact.
        eps: The radius in pixel units, such as `8 / 255`.
        steps: The number of gradient steps.
        step_size: The length of each step, in the same norm and units as `eps`.
        key: The JAX random key for the start.

    Returns:
        The attacked images in float32, each in [0, 1] and within `eps` of its original. An image whose gradient was
        not finite comes back as NaN, so that it cannot pass for a failed attack.

    Raises:
        UserError: If an argument has the wrong shape, type or range.

    >>> def model(images):
    ...     brightness = images.mean(axis=(1, 2, 3))
    ...     return jnp.stack([brightness, 1 - brightness], axis=-1)
    >>> images, labels = jnp.full((1, 4, 4, 3), 0.75), jnp.array([0])
    >>> attacked = pgd(model, images, labels, norm="linf", eps=0.25, steps=5, step_size=0.1, key=jax.random.key(0))
    >>> float(attacked.max())
    0.5
    """
    threat = threat_model(norm, eps)
    images, labels = jnp.asarray(images), inputs.flat_labels(jnp.asarray(labels))
    inputs.check_layout(images, labels)
    images, classifier = images.astype(jnp.float32), as_classifier(model)
    if not isinstance(images, jax.core.Tracer):
        inputs.check_pixels(np.asarray(images))
    classifier = as_traced_now(classifier, images.shape)
    if not isinstance(labels, jax.core.Tracer):
        cache_key = cache_key_of(classifier)
        cache_key.classes = cache_key.classes or inputs.count_classes(classifier, images.shape)
        inputs.check_labels(np.asarray(labels), cache_key.classes)
    for name, value in (("steps", steps), ("step_size", step_size)):
        if not isinstance(value, jax.core.Tracer) and not float(value) >= 0:
            raise UserError(f"{name} must be at least 0, not {value}.")
    trials = Trial(images, labels, labels, example_keys(key, jnp.arange(len(images))))
    attack = in_32_bits(Pgd(threat, steps, step_size))
    with mistakes.explained_gradient():
        return jax.lax.stop_gradient(_attack(*jax.lax.stop_gradient((classifier, attack, trials)), is_built_in(model)))


def _attack(classifier: Partial, attack: Pgd, trials: Trial, built_in: bool) -> jax.Array:
    """Runs the attack: in microbatches if it is outside `jit`, on one CPU device, and the model allows that."""
    leaves, images, cache_key = jax.tree.leaves((classifier, attack, trials)), trials.image, cache_key_of(classifier)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves) or not cache_key.is_self_contained:
        return _nested(classifier, attack, trials)  # Only the outermost `jit` may have compiler options.
    mesh = devices.data_mesh(list(images.devices()))
    count = microbatches.count_microbatches(images.shape, mesh) if mesh.size == 1 else 1
    if count > 1 and not cache_key.treats_images_apart:
        cache_key.treats_images_apart = microbatches.treats_images_apart(classifier, images, count)
    if count == 1 or not cache_key.treats_images_apart:
        return _outermost(mesh, built_in)(classifier, attack, trials)
    return microbatches.in_threads(_outermost(mesh, built_in), (classifier, attack), trials, count)


def _run_steps(classifier: Partial, attack: Pgd, trials: Trial, mesh: Mesh | None = None) -> jax.Array:
    return run_steps(for_attack(classifier, trials.image, mesh), attack, trials)


_nested = jax.jit(_run_steps)


@functools.cache
def _outermost(mesh: Mesh, built_in: bool) -> jax.stages.Wrapped:
    options = devices.compiler_options(mesh, built_in=built_in)
    return jax.jit(functools.partial(_run_steps, mesh=mesh), compiler_options=options)
