"""JAX models that are not plain NNX modules with several logits."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import arobust
from arobust.adapters import modules
from arobust.runtime import files
from tests.helpers import GRAY, ROOT, ZERO, example_from_the_manual, linear, tiny_config

pytestmark = pytest.mark.usefixtures("one_device")

QUICK = {"train__method": "vanilla", "train__epochs": 6, "optimizer__learning_rate": 0.01}


def losses(run):
    return [record["loss"] for record in files.read_json_lines(run / "metrics.jsonl")]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "factory"), [("in_linen", "Bridged"), ("in_equinox", "Wrapped")])
def test_the_manuals_wrappers_train_reload_and_evaluate(name, factory, tmp_path):
    make = getattr(example_from_the_manual(name), factory)
    model = arobust.train(
        tiny_config(**QUICK | {"train__method": "pgd", "attack__eps": 0.02}), tmp_path, model=make(8, nnx.Rngs(0))
    )
    assert losses(tmp_path)[-1] < 0.7 * losses(tmp_path)[0]
    statistics = [value for path, value in modules.get_weights(model).items() if path.endswith(".mean")]
    assert [bool(value.any()) for value in statistics] == [True] * (name == "in_linen")
    again = arobust.load_model(tmp_path, into=make(8, nnx.Rngs(1)))
    found = arobust.evaluate(again, *arobust.load_data("digits", "train", examples=48), eps={"linf": 0.2}, suite="pgd")
    assert found.accuracy["clean"] > 0.5 > found.accuracy["pgd_linf"] and not found.warnings


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_one_logit_stands_for_class_one(shape):
    images, labels = (
        np.float32([0.3, 0.45, 0.55, 0.7]).reshape(4, 1, 1, 1) * np.ones((4, 4, 4, 3), np.float32),
        [0, 0, 1, 1],
    )
    found = arobust.evaluate(
        lambda x: (x.mean((1, 2, 3)) - 0.5).reshape(shape), images, labels, eps={"linf": 0.1}, suite="pgd"
    )
    assert found.correct["clean"].all() and found.robust.tolist() == [True, False, False, True]


class Awkward(nnx.Module):
    """It keeps its `Rngs`, takes its mode as an argument, and has a single logit."""

    def __init__(self):
        self.rngs, self.passes = nnx.Rngs(0), nnx.BatchStat(jnp.zeros(()))
        self.head = nnx.Linear(192, 1, rngs=self.rngs)

    def __call__(self, images, train=False):
        if train:
            self.passes[...] += 1
            images += 0.01 * jax.random.normal(self.rngs.noise(), images.shape)
        return self.head(images.reshape(len(images), -1) - 0.5)


@pytest.mark.slow
def test_an_awkward_module_trains_in_training_mode(tmp_path):
    images, labels = arobust.load_data("digits", "train", examples=48)
    images, labels = np.uint8(255 * images), np.int32(labels < 5)
    np.savez(tmp_path / "d.npz", x_train=images, y_train=labels, x_test=255 - images, y_test=labels)
    config = tiny_config(**QUICK, data__name="custom", data__dir=tmp_path / "d.npz")
    model = arobust.train(config, tmp_path / "run", model=Awkward())
    assert model.passes[...] == 18 and losses(tmp_path / "run")[-1] < 0.85 * losses(tmp_path / "run")[0]


class WithoutWeights(nnx.Module):
    def __call__(self, images):
        return images.reshape(len(images), -1)[:, :10]


def test_a_module_without_weights_is_stored_and_not_trained(tmp_path):
    with pytest.raises(arobust.UserError, match="nothing to train"):
        arobust.train(tiny_config(), tmp_path, model=WithoutWeights())
    for _ in range(2):
        arobust.train(tiny_config(train__epochs=0), tmp_path, model=WithoutWeights())
    assert not modules.get_weights(arobust.load_model(tmp_path, into=WithoutWeights()))


def through_numpy(images):
    return jax.pure_callback(np.asarray, jax.ShapeDtypeStruct(images.shape, images.dtype), images)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x: x.reshape(len(x), 5), r"shape \(\d+, 8, 8, 3\), that is \(batch, height.*TypeError.*\n.*image size"),
        (lambda x: linear(np.asarray(x)), "NumPy, Pillow.*straight-through"),
        (lambda x: linear(through_numpy(x)), "no gradient.*\n.*straight through"),
        (lambda x, key: linear(x), "suite 'rand'"),
        (linen.Dense(4), "Linen module needs its variables"),
    ],
)
def test_what_a_model_raises_is_explained_and_attached(model, message):
    with pytest.raises(arobust.UserError, match=message) as caught:
        arobust.evaluate(model, GRAY, ZERO, eps={"linf": 0.01}, suite="pgd")
    assert caught.value.__cause__ is not None and len(str(caught.value).splitlines()) == 2


@pytest.mark.slow
def test_the_manuals_jpeg_recipe_works_under_two_devices_and_needs_no_pytorch():
    program = """
import sys, numpy as np, arobust
from tests.helpers import example_from_the_manual
model = example_from_the_manual("straight_through").behind_jpeg(lambda images: images.mean((1, 2, 3)) - 0.5)
images = np.linspace(0.52, 0.83, 32).reshape(-1, 1, 1, 1) * np.ones((32, 64, 64, 3))
found = arobust.evaluate(model, images, np.ones(32, int), eps={"linf": 0.105}, suite="pgd")
assert not found.robust[:8].any() and found.robust[9:].all(), found.robust
assert "torch" not in sys.modules
"""
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, env=environment, check=True, timeout=200)
