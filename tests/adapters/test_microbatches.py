"""`attacks.pgd` splits a large batch on a CPU, but only if that cannot change the answer."""

import jax
import numpy as np
import pytest

from arobust import attacks
from arobust.adapters import microbatches
from tests.helpers import random_linear

pytestmark = [pytest.mark.on_cpu, pytest.mark.slow]

LINEAR, IMAGES, LABELS, _ = random_linear(shape=(32, 32, 3), examples=64)
OFFSETS = np.random.default_rng(0).normal(size=(64, 5))


@pytest.mark.parametrize(
    ("model", "is_split"),
    [
        (LINEAR, True),
        (lambda images: LINEAR(images - images.mean(0)), False),
        (lambda images: LINEAR(images) + OFFSETS, False),
    ],
    ids=["each image alone", "batch statistics", "one batch size"],
)
def test_the_answer_is_that_of_the_whole_batch(model, is_split, monkeypatch):
    calls, in_threads = [], microbatches.in_threads
    monkeypatch.setattr(microbatches, "in_threads", lambda *arguments: calls.append(1) or in_threads(*arguments))

    def attack(images):
        return attacks.pgd(model, images, LABELS, norm="l2", eps=1.0, steps=3, step_size=0.3, key=jax.random.key(0))

    np.testing.assert_allclose(attack(IMAGES), jax.jit(attack)(IMAGES), atol=1e-5)
    assert len(calls) == is_split
