"""What a user can change in the training step: logged terms, the optimizer, and which parameters are trained."""

import shutil
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import arobust
from arobust.adapters import modules
from arobust.config import parsing
from arobust.config.schema import OptimizerSettings, Settings
from arobust.runtime import devices, object_hashes, user_code
from arobust.training import checks, freezing
from arobust.training.window import Window
from tests.helpers import TinyNet, final_state, relative_error, tiny_config
from tests.training.helpers import IMAGES, LABELS, PLAIN_SGD, changed, gradients, make_plan, take_steps

NOTEBOOK = """
import arobust
SCALE = {}
class Scaled(arobust.Objective):
    radii = dict()
    def loss(self, network, batch, attacked):
        logits = network(attacked)
        return (lambda: SCALE)() * batch.cross_entropy(logits).mean(), logits, dict(scale=SCALE)
"""


def from_a_notebook(scale):
    exec(NOTEBOOK.format(scale), names := {"__name__": "a_notebook"})
    return names["Scaled"]


class Logging(arobust.Objective):
    radii = {}  # noqa: RUF012

    def __init__(self, terms=lambda batch: {"mean_label": batch.labels.mean()}, owned=None):
        self.terms, self.owned = terms, owned

    def loss(self, network, batch, attacked):
        logits = network(attacked)
        return batch.cross_entropy(logits).mean(), logits, self.terms(batch)


def try_objective(objective):
    with user_code.naming(objective) as name:
        return checks.try_own_code(TinyNet(), make_plan(name), devices.data_mesh(jax.devices()[:1]))


def test_a_term_is_the_mean_over_the_accumulation_steps():
    _, [metrics] = take_steps(TinyNet(), make_plan(f"{__name__}:Logging", accumulation_steps=2))
    assert metrics["mean_label"] == pytest.approx(LABELS[0].mean())


def test_a_term_that_is_not_finite_is_left_out_of_its_record():
    (window := Window()).add(1, {"loss": 1.0, "gradient_norm": 1.0, "term": np.nan})
    assert window.take_means() == {"loss": 1, "gradient_norm": 1}


@pytest.mark.parametrize(
    ("objective", "message"),
    [
        (Logging(lambda batch: {"loss": 1.0}), "cannot log a term as 'loss'"),
        (Logging(lambda batch: {"labels": batch.labels}), "must be a single number"),
        (Logging(owned=nnx.Param(jnp.ones(()))), "`owned` .* never be trained.\nPut them in the network"),
        (Logging(owned={"probe": nnx.Linear(10, 2, rngs=nnx.Rngs(0))}), "never be trained"),
    ],
)
def test_what_would_be_lost_is_refused(objective, message):
    with pytest.raises(arobust.UserError, match=message):
        try_objective(objective)


def test_a_teacher_is_not_refused():
    teacher = modules.in_mode(TinyNet(seed=1), training=False)
    objective = Logging(lambda batch: {"teacher": seen.append(1) or teacher(batch.images).mean()}, teacher)
    seen = []
    try_objective(objective)
    assert seen


def test_an_objects_hash_follows_its_code_its_constants_and_its_attributes():
    hashes = [object_hashes.of_object(from_a_notebook(scale)) for scale in (1, 1, 2)]
    assert hashes[0] == hashes[1] != hashes[2]
    hashes = [object_hashes.of_object(Logging(owned=np.full(2, value))) for value in (1, 1, 2)]
    assert hashes[0] == hashes[1] != hashes[2]


@pytest.mark.slow
def test_an_objective_from_a_notebook_trains_resumes_and_is_not_mixed_with_its_edit(tmp_path, one_device):
    config, log = tiny_config(train__checkpoint_every_epochs=1), []
    arobust.train(config, tmp_path, objective=from_a_notebook(2)(), callback=log.append)
    assert {record["scale"] for record in log} == {2}
    whole = final_state(tmp_path)
    shutil.rmtree(tmp_path / "checkpoints/6")
    with pytest.raises(arobust.UserError, match="code of the objective"):
        arobust.train(config, tmp_path, objective=from_a_notebook(3)())
    arobust.train(config, tmp_path, objective=from_a_notebook(2)())
    np.testing.assert_equal(final_state(tmp_path), whole)


def test_a_users_optimizer_gets_our_schedule_and_nothing_else():
    model, own = TinyNet(), OptimizerSettings("optax:sgd", learning_rate=1.0, warmup_fraction=0.5, weight_decay=0.3)
    plain, half = (take_steps(model, make_plan("vanilla", each))[0] for each in (PLAIN_SGD, own))
    assert relative_error(jax.tree.map(lambda x: 2 * x, gradients(model, half)), gradients(model, plain)) < 1e-5


@pytest.mark.parametrize(("name", "message"), [("optax:scale", "takes `learning_rate`"), ("builtins:dict", "a dict")])
def test_a_function_that_gives_no_optimizer_is_refused(name, message):
    with pytest.raises(arobust.UserError, match=message):
        checks.try_own_code(TinyNet(), make_plan("vanilla", OptimizerSettings(name)), devices.data_mesh())


@pytest.mark.slow
def test_a_users_optimizer_resumes_bit_for_bit_and_its_edit_is_noticed(tmp_path, monkeypatch, one_device):
    source = "from optax import adam, add_noise, chain\n"
    source += "def make(learning_rate): return chain(add_noise({}, 0.5, key=0), adam(learning_rate))"
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "noisy", raising=False)
    (tmp_path / "noisy.py").write_text(source.format(0.01))
    config = tiny_config(optimizer__name="noisy:make", train__method="vanilla", train__checkpoint_every_epochs=1)
    arobust.train(config, run := tmp_path / "run")
    whole = final_state(run)
    shutil.rmtree(run / "checkpoints/6")
    arobust.train(config, run)
    np.testing.assert_equal(final_state(run), whole)
    (tmp_path / "noisy.py").write_text(source.format(0.02))
    with pytest.raises(arobust.UserError, match="code of the optimizer"):
        arobust.train(config, run)


@pytest.mark.slow
def test_frozen_weights_stay_exactly_under_decay_awp_and_averaging():
    model = TinyNet()
    plan = make_plan("trades", OptimizerSettings(learning_rate=0.1, weight_decay=0.5))
    state, _ = take_steps(model, changed(plan, freeze=("conv.*",), awp_gamma=0.01, average_decay=0.7), steps=3)
    for weights in (state.weights, state.params | state.buffers):
        moved = {name for name, value in modules.get_weights(model).items() if (weights[name] != value).any()}
        assert moved == {"head.kernel", "head.bias"}


def test_a_frozen_batch_norm_trains_as_it_is_evaluated():
    model = TinyNet(dropout=0)
    model.conv.norm.mean[...] = jnp.full(4, 0.3)
    state, _ = take_steps(model, changed(make_plan("vanilla"), freeze=("*.norm.scale", "*.norm.bias")))

    def loss(params):
        logits = modules.with_weights(modules.in_mode(model, training=False), params)(IMAGES[0] / np.float32(255))
        return optax.softmax_cross_entropy_with_integer_labels(logits, LABELS[0]).mean()

    before = {name: modules.get_weights(model)[name] for name in state.params}
    assert relative_error(jax.tree.map(np.subtract, before, state.params), jax.grad(loss)(before)) < 1e-4
    assert (state.buffers["conv.norm.mean"] == np.float32(0.3)).all()


@pytest.mark.parametrize(
    ("pattern", "message"), [("conv", r"matches no(.|\n)*head\.kernel"), ("*", "nothing to train")]
)
def test_a_pattern_that_matches_nothing_or_everything_is_refused(pattern, message):
    with pytest.raises(arobust.UserError, match=message):
        freezing.frozen_names(TinyNet(), [pattern])


@pytest.mark.parametrize("text", ["blocks.[01].*,[!h]*", "['blocks.[01].*', '[!h]*']", "[blocks.[01].*,[!h]*]"])
def test_a_patterns_brackets_survive_the_command_line(text):
    assert parsing.override(Settings(), {"train.freeze": text}).train.freeze == ("blocks.[01].*", "[!h]*")
