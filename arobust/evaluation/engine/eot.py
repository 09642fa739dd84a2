"""Averages a randomised model's feedback over its draws: expectation over transformation (Athalye et al., 2018)."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from arobust.adapters.classifier import Classifier
from arobust.adapters.feedback import Feedback
from arobust.attacks import losses
from arobust.attacks.base import Attack, batch_loss
from arobust.evaluation.engine.slots import Slots, withstands
from arobust.runtime import devices

SAMPLES = 20  # for each gradient, as in AutoAttack's `rand`


def mean_feedback(
    classifier: Classifier, attack: Attack, slots: Slots, rows: np.ndarray, age: np.ndarray
) -> tuple[Feedback, jax.Array]:
    """Returns the mean feedback, and the share of the samples that misclassified each point.

    `age` counts the rounds that each trial has had, so that every round gets new samples.
    """
    keys_for, add, mean = _programs(classifier.mesh)
    loss, totals = batch_loss(attack, slots.trial), None
    first = devices.put((SAMPLES * age).astype(np.uint32), devices.batched(classifier.mesh))
    for sample in range(SAMPLES):
        keys = keys_for(slots.trial.key, first, np.uint32(sample))
        totals = add(
            totals, classifier.query(loss, slots.state.point, True, rows, keys), slots.trial.label, slots.trial.required
        )
    return mean(totals)


@functools.cache
def _programs(mesh: Mesh) -> list[Callable]:
    return [devices.compile_for(mesh, function) for function in (_keys, _add, _mean)]


def _keys(keys: jax.Array, first: jax.Array, sample: jax.Array) -> jax.Array:
    return jax.vmap(lambda key, n: jax.random.fold_in(jax.random.fold_in(key, 2**31 - 1), n))(keys, first + sample)


def _add(totals: Any, feedback: Feedback, labels: jax.Array, required: Any) -> tuple[Feedback, jax.Array]:
    # The small second term breaks ties between points that fail equally often.
    log_odds = jax.vmap(losses.log_odds)(losses.without_infinity(feedback.logits), labels)
    errors = ~withstands(feedback.logits, labels, required) + 1e-3 * jnp.nan_to_num(jax.nn.sigmoid(log_odds))
    return (feedback, errors) if totals is None else jax.tree.map(jnp.add, totals, (feedback, errors))


def _mean(totals: Any) -> Any:
    return jax.tree.map(lambda total: total / SAMPLES, totals)
