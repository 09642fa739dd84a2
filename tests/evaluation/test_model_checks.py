"""A model whose figures would not be valid gets none, and one that can be put right is."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import arobust
from arobust.evaluation import suites
from arobust.evaluation.evaluator import Evaluator
from arobust.evaluation.suite_runner import threat_models
from tests.helpers import GRAY, ZERO, breaking_radii, linear, random_linear

pytestmark = pytest.mark.usefixtures("one_device")

NOISE = np.random.default_rng(0)


class Noisy(nnx.Module):
    def __init__(self):
        self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))

    def __call__(self, images):
        return linear(self.dropout(images, deterministic=False))


REFUSED = {
    "dropout": (Noisy(), "is randomised"),
    "noise from Python": (
        lambda x: linear(x) + 0.01 * NOISE.standard_normal(4) - np.array([0, 0, 0, np.inf]),
        "is randomised",
    ),
    "a fixed key": (lambda x: linear(x + 0.05 * jax.random.normal(jax.random.key(0), x.shape)), "place in the batch"),
    "batch mates": (lambda x: linear(x - x.mean(axis=0) + 0.5), "batch mates"),
    "saturated softmax": (lambda x: jax.nn.softmax(20 * linear(x)), "Remove the final softmax"),
    "saturated sigmoids": (lambda x: jax.nn.sigmoid(100 * linear(x)), "Remove the final sigmoid"),
    "one-hot answers": (lambda x: jax.nn.one_hot(linear(x).argmax(-1), 4), "Remove the final softmax"),
}


@pytest.mark.parametrize(("model", "message"), REFUSED.values(), ids=REFUSED)
def test_a_model_without_a_valid_figure_is_refused_before_anything_is_stored(tmp_path, model, message):
    with pytest.raises(arobust.UserError, match=message):
        arobust.evaluate(model, GRAY, ZERO, eps={"linf": 0.04}, suite="pgd", workdir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_noise_from_a_fixed_key_is_found_in_batches_of_one_too():
    with pytest.raises(arobust.UserError, match="place in the batch"):
        Evaluator.start(REFUSED["a fixed key"][0], GRAY, ZERO, batch_size=1, seed=0)


def test_the_rounding_of_half_precision_is_not_taken_for_noise():
    def model(images):  # Every second row is rounded the other way.
        return (linear(images) * (1 + 0.004 * (jnp.arange(len(images)) % 2))[:, None]).astype(jnp.bfloat16)

    assert Evaluator.start(model, GRAY, ZERO, batch_size=8, seed=0).clean.correct.all()


def test_a_final_sigmoid_is_refused():
    images = np.concatenate([GRAY - 0.1, GRAY + 0.1])
    with pytest.raises(arobust.UserError, match="Remove the final sigmoid"):
        Evaluator.start(lambda x: jax.nn.sigmoid(linear(x)[:, 0]), images, [1, 0], batch_size=8, seed=0)


@pytest.mark.parametrize("framework", ["jax", "torch"])
def test_probabilities_give_the_figure_of_their_logits(framework):
    logits, images, labels, weights = random_linear(classes=2)
    radii = breaking_radii(logits(images), weights, "linf")
    eps, scale = float(np.median(radii)), 60 / np.ptp(logits(images), axis=1).max()  # so most probabilities round to 1
    if framework == "jax":

        def model(images):
            return jax.nn.softmax(scale * logits(images))
    else:
        torch = pytest.importorskip("torch")

        class Model(torch.nn.Module):
            def forward(self, x):
                return (float(scale) * (x.permute(0, 2, 3, 1).flatten(1) - 0.5) @ torch.tensor(weights)).softmax(1)

        model, images = Model(), torch.tensor(images).permute(0, 3, 1, 2)
    found = arobust.evaluate(model, images, labels, eps={"linf": eps}, suite="fast")
    assert found.robust.tolist() == (radii > eps).tolist() and not found.warnings


def test_a_sigmoid_for_each_class_is_undone():
    def model(images):
        return jax.nn.sigmoid(linear(images) * jnp.array([20, 1, 1, 1]))

    found = Evaluator.start(model, GRAY, ZERO, batch_size=8, seed=0).driver.predict(GRAY)
    np.testing.assert_allclose(found, [[7, 0, -10, -11]], atol=1e-3)


def test_outputs_for_other_classes_are_named_at_any_number_of_images():
    model, images, answers, _ = random_linear(classes=1000)

    def warnings(count, labels):
        return arobust.evaluate(model, images[:count], labels[:count], eps={}).warnings

    with pytest.raises(arobust.UserError, match="1,000 classes and the labels end at 9"):
        warnings(24, np.arange(24) % 10)
    assert "other classes" in warnings(1, np.array([3]))[0]
    assert warnings(24, answers) == warnings(1, answers) == []


def test_rand_is_only_an_upper_bound_for_a_model_that_ignores_its_key():
    evaluator = Evaluator.start(lambda images, key: linear(images), GRAY, ZERO, batch_size=8, seed=0, randomised=True)
    [column] = suites.find("rand").columns_for(threat_models({"linf": 0.1}), 4)
    assert (column.info.strength, evaluator.info(column).strength) == ("standard", "upper_bound")


def test_logits_that_look_like_probabilities_by_chance_are_logits():
    def model(images):
        lead = 1 + 10 * (images.mean((1, 2, 3)) - 0.5)
        return jnp.stack([lead, 0 * lead], axis=-1)

    assert arobust.evaluate(model, GRAY, ZERO, eps={"linf": 0.2}, suite="pgd").accuracy["worst_case"] == 0
