import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import arobust
from arobust.evaluation.engine.slots import is_correct
from arobust.evaluation.evaluator import Evaluator
from tests.helpers import GRAY, ZERO, Linear, TinyNet, W, linear

pytestmark = pytest.mark.usefixtures("one_device")


NOISY_IMAGES = np.random.default_rng(0).uniform(0.3, 0.7, (120, 8, 8, 3)).astype(np.float32)


def evaluate(model, images=GRAY, labels=ZERO, suite="pgd"):
    return arobust.evaluate(model, images, labels, eps={"linf": 0.04}, suite=suite, batch_size=8)


def warnings_before_attacking(model, images=GRAY, labels=ZERO):
    return Evaluator.start(model, images, labels, batch_size=8, seed=0).warnings


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Linear(gradient=0), "gradient masking"),
        (lambda images: linear(images + jnp.sqrt(images - images)), "gradient was non-finite"),
    ],
)
def test_useless_gradients_are_reported(model, message):
    assert any(message in warning for warning in evaluate(model).warnings)


@pytest.mark.parametrize("clean", [0, 1])
def test_nan_logits_are_never_robust(clean):
    def model(when_clean, images):
        untouched = (images == 0.5).all(axis=(1, 2, 3))[:, None]
        return jnp.where(untouched & when_clean, linear(images), jnp.nan)

    found = evaluate(Partial(model, bool(clean)))
    assert (found.accuracy["clean"], found.accuracy["worst_case"]) == (clean, 0)
    assert any("logits were non-finite" in warning for warning in found.warnings)


@pytest.mark.parametrize(
    ("logits", "correct"),
    [([1, 0, -np.inf], True), ([0, -np.inf, -np.inf], True), ([-np.inf] * 3, False), ([np.inf, 0, 0], False)],
)
def test_only_a_wrong_class_may_be_infinite(logits, correct):
    assert is_correct(np.array(logits), 0) == correct


def test_a_function_over_a_module_in_training_mode_is_refused():
    model = TinyNet()
    with pytest.raises(arobust.UserError, match="training mode"):
        evaluate(lambda images: model(images))


@pytest.mark.parametrize("suite", ["pgd", pytest.param("fast", marks=pytest.mark.slow)])
def test_a_model_that_ignores_its_input_is_told_so_and_nothing_else(suite):
    found = evaluate(Linear(kernel=0 * W), NOISY_IMAGES[:2], [0, 1], suite)
    [warning] = found.warnings
    assert "ignores its input" in warning and found.accuracy["worst_case"] == 0.5


@pytest.mark.parametrize("gradient", [0, 1])
def test_a_model_that_always_answers_one_class_is_told_so_and_nothing_else(gradient):
    [warning] = evaluate(Linear(bias=100, gradient=gradient), NOISY_IMAGES, np.arange(120) % 4).warnings
    assert "answers class 0 for every test image" in warning


def test_guessing_is_reported_but_not_on_a_tiny_or_lopsided_test_set():
    model = Linear(bias=3.5)  # gives classes 0 and 1 about equally often
    answers, unrelated = np.asarray(model(NOISY_IMAGES).argmax(-1)), np.arange(120) % 4
    [warning] = warnings_before_attacking(model, NOISY_IMAGES, unrelated)
    assert "no better than guessing (25.0%)" in warning
    assert warnings_before_attacking(model, NOISY_IMAGES, answers) == []
    assert warnings_before_attacking(model, NOISY_IMAGES[:20], unrelated[:20]) == []
    assert warnings_before_attacking(Linear(bias=100), NOISY_IMAGES, np.arange(120) // 118) == []
