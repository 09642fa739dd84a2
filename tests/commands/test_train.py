import json

import numpy as np
import pytest
from flax import nnx

import arobust
from arobust import data
from arobust.adapters import modules
from arobust.runs.directory import RunDirectory
from tests.helpers import TinyNet, tiny_config


class FlaxNet(nnx.Module):
    """Made of Flax's own layers, and normalising with a plain array."""

    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.mean = nnx.data(np.full(3, 0.5, np.float32))
        self.body = nnx.Sequential(
            nnx.Conv(3, 4, (3, 3), rngs=rngs), nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)
        )
        self.head = nnx.Linear(256, 10, rngs=rngs)

    def __call__(self, images):
        return self.head(self.body(images - self.mean).reshape(len(images), -1))


@pytest.mark.slow
def test_a_users_own_network_trains_and_reloads(tmp_path):
    model, config = FlaxNet(0), tiny_config(model__name="small_cnn")
    untrained = modules.fingerprint(model)
    assert arobust.train(config, tmp_path, model=model) is model
    assert modules.fingerprint(model) != untrained
    images = data.EvaluationImages(data.load_split("digits", "", "test"), 8)[:4]
    np.testing.assert_array_equal(arobust.load_model(tmp_path, into=FlaxNet(1))(images), model(images))
    with pytest.raises(arobust.UserError, match="into="):
        arobust.load_model(tmp_path)
    with pytest.raises(arobust.UserError, match=r"lacks conv\.conv\.kernel"):
        arobust.load_model(tmp_path, into=TinyNet())


def test_mean_and_deviation_are_saved_with_the_weights(tmp_path):
    arobust.train(tiny_config(model__name="small_cnn", train__epochs=0, data__std=(0.1, 0.2, 0.3)), tmp_path)
    model = arobust.load_model(tmp_path, into=arobust.create_model("small_cnn", num_classes=10, image_size=8))
    np.testing.assert_allclose(model.std[...], [0.1, 0.2, 0.3])


def test_a_network_with_the_wrong_number_of_classes_is_refused(tmp_path):
    with pytest.raises(arobust.UserError, match="7 logits"):
        arobust.train(tiny_config(), tmp_path / "run", model=TinyNet(num_classes=7))
    assert not (tmp_path / "run").exists()


def test_a_second_writer_is_refused(tmp_path):
    with RunDirectory(tmp_path).locked(), pytest.raises(arobust.UserError, match="Another process"):
        arobust.train(tiny_config(), tmp_path)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("config.json", {"format_version": 99}, "Upgrade arobust"),
        ("run.json", {"train_data_sha256": "0"}, "other training data"),
    ],
)
def test_a_run_that_cannot_be_continued_is_refused(tmp_path, name, change, message):
    config = tiny_config(train__epochs=0)
    arobust.train(config, tmp_path)
    (tmp_path / name).write_text(json.dumps(json.loads((tmp_path / name).read_text()) | change))
    with pytest.raises(arobust.UserError, match=message):
        arobust.train(config, tmp_path)
