"""Drives attacks on a PyTorch module. The attacks stay compiled JAX, and PyTorch is called between their steps.

A callback from inside the compiled step would be shorter, but it can deadlock, and it repeats the forward pass.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from arobust.adapters.pytorch import TorchClassifier
from arobust.attacks.base import Attack, Feedback, Trial, query
from arobust.attacks.pytrees import in_32_bits
from arobust.evaluation.engine import slots as device
from arobust.evaluation.engine.batch_size import equal_waves
from arobust.evaluation.engine.driver import Driver, compile_for
from arobust.evaluation.engine.stages import Stage


class PyTorchDriver(Driver):
    """A driver whose `classifier` is a `TorchClassifier`. Its mesh is one CPU device, whatever PyTorch runs on."""

    # How many batches' worth of slots a stage without gradients may fill. It keeps no activations, so they fit.
    widening = 1

    def predict(self, pixels: np.ndarray, classifier: Any = None, examples: np.ndarray | None = None) -> np.ndarray:
        self.predictions += len(pixels)
        with self.classifier.at_highest():
            return self.classifier.logits(pixels)

    def _count_slots(self, stage: Stage, trials: int) -> int:
        if any(stage.attack.queries):
            return self.batch_size  # Empty slots cost nothing, and another size would be compiled again.
        return equal_waves(trials, self.widening * self.batch_size)

    def _advance(self, attack: Attack, slots: device.Slots) -> tuple[device.Slots, np.ndarray]:
        # PyTorch takes any batch size, so the slots whose trials have ended cost nothing.
        before, rows = slots, np.flatnonzero(slots.status.open)
        for with_gradient in attack.queries if len(rows) else ():
            with self.classifier.at_highest(self.searches_at_highest):
                feedback = query_pytorch(self.classifier, attack, slots.state.point, slots.trial, with_gradient, rows)
            slots = _responder(self.mesh)(attack, before, slots, feedback)
        return slots, len(rows) * np.array([len(attack.queries), sum(attack.queries)])


@functools.cache
def _responder(mesh: Mesh) -> Callable:
    def respond(attack: Attack, before: device.Slots, slots: device.Slots, feedback: Feedback) -> device.Slots:
        return device.hold_closed(before, device.respond(attack, slots, feedback))

    return compile_for(mesh, respond)


def query_pytorch(
    classifier: TorchClassifier, attack: Attack, points: jax.Array, trials: Trial, with_gradient: bool, rows: np.ndarray
) -> Feedback:
    """Does what `attacks.base.query` does, for these rows of the batch. The others get zeros as their logits."""

    def padded(values: np.ndarray) -> np.ndarray:
        whole = np.zeros((len(points), *values.shape[1:]), np.float32)
        whole[rows] = values
        return whole

    pixels = np.asarray(points)[rows]
    if not with_gradient:
        return _loss_of_logits(attack, padded(classifier.logits(pixels)), trials, False)
    logits, pull_back = classifier.logits_and_pull_back(pixels)
    feedback = _loss_of_logits(attack, padded(logits), trials, True)
    return feedback._replace(gradient=padded(pull_back(np.asarray(feedback.gradient)[rows])))


@functools.partial(jax.jit, static_argnums=3)
def _loss_of_logits(attack: Attack, logits: jax.Array, trials: Trial, with_gradient: bool) -> Feedback:
    """Returns the attack's loss, and its gradient with respect to the logits."""
    return query(lambda same: same, in_32_bits(attack), logits, trials, with_gradient, allow_infinity=True)
