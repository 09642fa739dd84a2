"""The driver and its verdicts, through the cheapest suite."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import arobust
from arobust.adapters import modules
from arobust.attacks.base import Attack
from arobust.attacks.square import square
from arobust.attacks.threats import Linf
from arobust.evaluation import suites
from arobust.evaluation.engine.stages import Column, Stage
from arobust.evaluation.evaluator import Evaluator
from arobust.evaluation.suite_runner import run_columns, threat_models
from arobust.runtime import devices
from tests.helpers import GRAY, ZERO, Linear, TinyNet, assert_feasible, linear, random_linear

pytestmark = pytest.mark.usefixtures("one_device")

RADII = {"linf": 0.004, "l2": 0.04, "l1": 0.15}


def evaluate(model, images=GRAY, labels=ZERO, *, eps=None, suite="pgd", **options):
    return arobust.evaluate(model, images, labels, eps={"linf": 0.051} if eps is None else eps, suite=suite, **options)


def evaluate_on(device_count, model, images, labels, eps, suite="pgd", **options):
    evaluator = Evaluator.start(model, images, labels, mesh=devices.data_mesh(jax.devices()[:device_count]), **options)
    return run_columns(evaluator, suites.find(suite).columns_for(threat_models(eps), evaluator.classes))


@pytest.mark.parametrize("norms", [["linf"], pytest.param(list(RADII), marks=pytest.mark.slow)], ids=str)
def test_verdicts_and_images_can_be_checked_from_outside(norms):
    model, images, labels, _ = random_linear()
    labels[0] = (labels[0] + 1) % 5
    found = evaluate(model, images, labels, eps=(radii := {norm: RADII[norm] for norm in norms}), batch_size=8)
    assert list(found.accuracy) == ["clean", *(f"pgd_{norm}" for norm in norms), "worst_case"]
    for norm, eps in radii.items():
        points, correct = found.adversarial[f"pgd_{norm}"], found.correct[f"pgd_{norm}"]
        assert 2 < correct.sum() < 22
        assert_feasible(points, images, norm, eps)
        np.testing.assert_array_equal(model(points).argmax(-1) == labels, correct)
        np.testing.assert_array_equal(
            points[correct | ~found.correct["clean"]], images[correct | ~found.correct["clean"]]
        )
    assert found.warnings == []


@pytest.mark.parametrize("layouts", [[(3, 4)], pytest.param([(1, 1), (64, 4)], marks=pytest.mark.slow)], ids=str)
def test_verdicts_depend_on_the_seed_alone(layouts):
    model, images, labels, _ = random_linear(examples=10)

    def attacked(batch_size, device_count, seed=0):
        found = evaluate_on(device_count, model, images, labels, {"linf": 0.006}, batch_size=batch_size, seed=seed)
        return found.adversarial["pgd_linf"]

    expected = attacked(8, 1)
    for batch_size, device_count in layouts:
        np.testing.assert_allclose(attacked(batch_size, device_count), expected, atol=1e-6)
    assert np.abs(attacked(8, 1, seed=1) - expected).max() > 1e-3


@pytest.mark.exhaustive
@pytest.mark.on_cpu
def test_autoattack_gives_the_same_verdicts_on_one_device_and_on_four():
    model, images, labels, _ = random_linear(examples=10)
    task = model, images, labels, {"linf": 0.004}, "autoattack"
    one, four = (evaluate_on(count, *task, batch_size=None, seed=0).robust for count in (1, 4))
    assert 0 < one.sum() < 10
    np.testing.assert_array_equal(four, one)


@pytest.mark.parametrize(("wrong", "examples"), [(2, 10), (9, 10), (10, 10), (0, 1)])
def test_a_partial_batch_counts_like_any_other(wrong, examples):
    labels = np.array([0] * (examples - wrong) + [1] * wrong)
    found = evaluate(Linear(), GRAY.repeat(examples, 0), labels, eps={"linf": 0.01}, batch_size=8)
    assert set(found.accuracy.values()) == {(examples - wrong) / examples}


def test_the_worst_case_is_taken_image_by_image():
    correct = {"clean": [1, 1, 1, 0], "a": [0, 1, 1, 0], "b": [1, 0, 1, 0]}
    found = arobust.Evaluation({name: np.array(row, bool) for name, row in correct.items()}, {}, [], 0, 0)
    assert found.accuracy == {"clean": 0.75, "a": 0.5, "b": 0.5, "worst_case": 0.25}


def test_intervals_are_wilsons():
    # Newcombe (1998), "Two-sided confidence intervals for the single proportion", Table I.
    found = arobust.Evaluation({"clean": np.arange(263) < 81}, {}, [], 0, 0)
    assert found.intervals["clean"] == pytest.approx((0.2553, 0.3662), abs=1e-4)


@pytest.mark.slow
def test_passes_are_counted_and_refilling_does_not_retrace():
    model, images, labels, _ = random_linear()
    traces, seen = [], []

    def counted(batch):
        traces.append(batch.shape)
        jax.debug.callback(lambda: seen.append(len(batch)))
        return model(batch)

    found = evaluate_on(1, counted, images, labels, {"linf": 0.005}, batch_size=4, seed=0)
    jax.effects_barrier()
    assert found.forward_passes == sum(seen)
    assert 21 * found.robust.sum() <= found.backward_passes < 21 * len(images)
    # Once for the output's shape, twice to recognise the model, twice to predict, and once to attack. One more trace
    # asks whether it takes other batch sizes.
    assert traces.count((4, 6, 6, 3)) == len(traces) - 1 <= 6


def test_an_nnx_model_is_evaluated_frozen_and_left_unchanged():
    model, images = TinyNet(), np.random.default_rng(0).random((8, 8, 8, 3), np.float32)
    labels, before = modules.in_mode(model, training=False)(images).argmax(-1), modules.fingerprint(model)
    assert evaluate(model, images, labels, eps={}).accuracy["clean"] == 1
    assert modules.fingerprint(model) == before
    assert not model.conv.norm.use_running_average


def test_a_bfloat16_model_is_judged_in_float32():
    class Threshold(nnx.Module):
        def __init__(self):
            self.dense = nnx.Linear(1, 2, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
            self.dense.kernel[...], self.dense.bias[...] = jnp.array([[0.0, 1.0]]), jnp.array([0.75, 0.0])

        def __call__(self, images):
            return self.dense(images[:, 0, 0, :1])

    model, images = Threshold(), GRAY + 0.25 + 0.4 / 255
    assert model(images).argmax() == 0
    assert evaluate(model, images, ZERO + 1, eps={"linf": 0.0}).accuracy["clean"] == 1
    assert model.dense.dtype == jnp.bfloat16


class State(NamedTuple):
    point: jax.Array
    step: jax.Array


class Cheat(Attack):
    offset: float

    def init(self, trial):
        return State(trial.image + self.offset, jnp.int32(0))

    def loss(self, logits, trial):
        return logits[1]

    def update(self, state, trial, feedback):
        return state._replace(step=state.step + 1)


@pytest.mark.parametrize(
    ("eps", "offset", "accuracy"), [(0.06, 0.06, 0), (0.06, 0.0601, 1), (0.9, 0.6, 1), (0.06, np.nan, 1)]
)
def test_only_a_feasible_point_breaks_an_example(monkeypatch, eps, offset, accuracy):
    def columns(threat, classes):
        return [Column("cheat", threat, (Stage("cheat", Cheat(threat, 1, offset)),))]

    monkeypatch.setitem(suites.SUITES, "cheat", suites.Suite(columns))
    assert evaluate(Linear(), eps={"linf": eps}, suite="cheat").accuracy["cheat_linf"] == accuracy


def with_pixel(value):
    images = GRAY.copy()
    images[0, 0, 0, 0] = value
    return images


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"images": with_pixel(-1.9)}, r"\[0, 1\].*-1.9"),
        ({"images": with_pixel(255)}, r"\[0, 1\].*255"),
        ({"images": with_pixel(np.nan)}, r"\[0, 1\].*NaN"),
        ({"images": GRAY.astype(np.uint8)}, "255"),
        ({"images": GRAY.transpose(0, 3, 1, 2)}, "channels-first"),
        ({"images": GRAY[0]}, "batch, height"),
        ({"images": GRAY[:0], "labels": ZERO[:0]}, "non-empty"),
        ({"labels": [4]}, "0 to 3"),
        ({"labels": [-1]}, "0 to 3"),
        ({"labels": [0.0]}, "integers"),
        ({"labels": [[1, 0, 0, 0]]}, "one-hot"),
        ({"eps": 0.1}, "maps norms"),
        ({"eps": {"linf": 8}}, "8/255"),
        ({"eps": {"inf": 0.1}}, "linf"),
        ({"suite": "pdg"}, "pgd"),
        ({"batch_size": 0}, "batch_size"),
        ({"model": lambda images: linear(images)[:, :, None]}, "shape"),
        ({"model": lambda images: (linear(images), None)}, "tuple"),
        ({"model": "resnet"}, "function"),
    ],
)
def test_bad_input_is_refused_with_the_cause(arguments, message):
    with pytest.raises(arobust.UserError, match=message):
        evaluate(**{"model": linear, **arguments})


def test_no_radius_gives_the_clean_accuracy_and_says_so():
    found = evaluate(Linear(), eps={})
    assert found.accuracy == {"clean": 1} and list(found.intervals) == ["clean"]
    assert "No attack was run, so there is no worst case" in repr(found)


def test_several_suites_share_one_worst_case_and_weak_figures_are_at_most():
    # Dense steps cannot reach the corner of the L1 ball at which this model breaks.
    weak, both = (
        evaluate(Linear(), eps={"l1": 0.125}, suite=suite) for suite in ("paper", ["paper", "paper_pgd,fast"])
    )
    assert weak.accuracy["worst_case"] == 1 and repr(weak).count("at most 100.0%") == 2 and weak.warnings
    assert both.accuracy == {"clean": 1, "dense_pgd_l1": 1, "fast_l1": 0, "worst_case": 0}
    assert repr(both).count("at most") == 1 and not both.warnings
    with pytest.raises(arobust.UserError, match="cannot go together"):
        evaluate(Linear(), suite="fast,rand")


def test_labels_may_be_a_column():
    found = evaluate(Linear(), GRAY.repeat(2, 0), [[0], [1]], eps={"linf": 0.01})
    assert found.correct["pgd_linf"].tolist() == [True, False]


def test_a_row_of_labels_is_not_taken_for_one_hot():
    with pytest.raises(arobust.UserError, match=r"not \(1, 2\)\.$"):
        evaluate(Linear(), GRAY.repeat(2, 0), [[0, 1]])


@pytest.mark.slow
def test_long_trials_run_in_even_waves():
    evaluator = Evaluator.start(Linear(), GRAY.repeat(10, 0), ZERO.repeat(10), batch_size=8, seed=0)
    progress = evaluator.attack(Column("square", Linf(0.01), (Stage("square", square(Linf(0.01), 1000)),)))
    assert progress.unbroken.all() and progress.passes.tolist() == [10 * 1001, 0]
