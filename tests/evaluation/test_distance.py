"""The suite `distance`, against closed forms."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import arobust
from arobust.attacks.threats import BALLS, THREATS
from arobust.evaluation import evaluator as evaluator_module
from arobust.evaluation.engine.progress import Progress, Storage
from arobust.evaluation.evaluator import Evaluator
from arobust.evaluation.suites import distance
from benchmarks import hard_models
from tests.evaluation.test_accelerators import imprecise
from tests.helpers import Linear, breaking_radii, distances, random_linear
from tests.rotation import in_rotation

pytestmark = pytest.mark.usefixtures("one_device")
EPS = {"linf": 0.2, "l2": 0.3, "l1": 0.5, "l0": 2}
BY_MARGIN = {  # for the margins 1 and 3.2; the second meets the box
    "linf": (0.125, 0.4),
    "l2": (1 / 22**0.5, 0.7),
    "l1": (0.25, 1.2),
    "l0": (1, 3),
}


def closed_form(margin, images):
    return ((images.reshape(len(images), -1) - 0.5) * jnp.array([4, -2, 1, 1])).sum(-1) - margin


@pytest.mark.parametrize("norm", in_rotation(BALLS, 0, quick=["l2"], always=BALLS))
def test_distances_are_the_closed_forms(norm):
    image, expected = np.full((1, 1, 2, 2), 0.5, np.float32), {1: BY_MARGIN[norm][0], 3.2: BY_MARGIN[norm][1], -1: 0}
    expected |= {2.5: 2, 4.5: np.inf} if norm == "l0" else {}  # One pixel would do, but L0 counts values.
    for margin, infimum in expected.items():
        model = Partial(closed_form, np.float32(margin))
        found = arobust.evaluate(model, image, [0], eps={norm: EPS[norm]}, suite="distance")
        [measured], column = found.distances[norm], f"distance_{norm}"
        assert infimum <= measured <= 1.001 * infimum
        assert found.correct[column][0] == (infimum > EPS[norm])
        assert distances(found.nearest[norm], image, norm)[0] == (measured if measured < np.inf else 0)
        assert (model(found.nearest[norm])[0] > 0) == (infimum < np.inf)
        assert distances(found.adversarial[column], image, norm)[0] <= EPS[norm]
        assert found.warnings == [] or infimum == 0


@pytest.mark.parametrize("norm", in_rotation(["linf", "l2"], 1))
def test_the_nearest_of_several_classes_is_found(norm):
    model, images, labels, weights = random_linear()
    found = arobust.evaluate(model, images, labels, eps={norm: 0.01}, suite="distance")
    exact = breaking_radii(model(images), weights, norm)
    np.testing.assert_allclose(found.distances[norm], exact, rtol=2e-3, atol=1e-5)
    assert f"Median distance from a correct image to an adversarial one: {THREATS[norm].title} " in repr(found)


@pytest.mark.parametrize("norm", in_rotation(BALLS, 1))
def test_a_flat_gradient_still_gives_every_image_a_witness_and_a_warning(norm):
    model, images = Linear(gradient=0), np.full((3, 8, 8, 3), 0.5, np.float32)
    found = arobust.evaluate(model, images, [0] * 3, eps={norm: 1 if norm == "l0" else 0.01}, suite="distance")
    exact = {"linf": 0.05, "l2": 0.35 / 15**0.5, "l1": 0.35 / 3, "l0": 1}[norm]
    assert (model(found.nearest[norm]).argmax(-1) != 0).all()
    assert (found.distances[norm] > 0.95 * exact).all() and (found.distances[norm] < 5 * exact).all()
    assert any("exactly zero" in warning for warning in found.warnings)


@pytest.mark.slow
def test_a_false_gradient_shows_even_if_the_radius_leaves_no_image_to_check():
    model, images, labels = hard_models.build(hard_models.HARD["rounding, large false gradient"])
    honest = hard_models.build(hard_models.Flaws())[0]
    found, true = (
        arobust.evaluate(each, images[:24], labels[:24], eps={"linf": 0.9}, suite="distance")
        for each in (model, honest)
    )
    assert true.warnings == [] and any("black-box" in warning for warning in found.warnings)
    assert np.median(found.distances["linf"]) < 1.25 * np.median(true.distances["linf"])


@pytest.mark.slow
def test_a_point_that_fails_at_full_precision_is_moved_outwards():
    levels = np.linspace(0.3, 0.43, 8, dtype=np.float32)
    images = np.ones((8, 4, 4, 3), np.float32) * levels[:, None, None, None]
    found = arobust.evaluate(imprecise, images, np.zeros(8, int), eps={"linf": 0.01}, suite="distance")
    assert (found.nearest["linf"].mean((1, 2, 3)) > 0.5).all()
    assert (found.distances["linf"] < 1.7 * (0.5 - levels)).all()


@pytest.mark.slow
def test_neither_kills_nor_the_batch_size_change_a_distance_or_its_witness(tmp_path, monkeypatch):
    model, images, labels, _ = random_linear()
    [column], record, calls = distance.columns(THREATS["l0"](0.0), 5), Progress.record, []

    def attack(size, storage=None):
        return Evaluator.start(model, images, labels, batch_size=size, seed=0).attack(column, storage)

    def die_now_and_then(self, *arguments):
        record(self, *arguments)
        calls.append(arguments[0])
        if len(calls) in (30, 125):
            raise KeyboardInterrupt

    whole, storage = attack(24), Storage(tmp_path / "progress.npz", tmp_path / "images.npy", 1e9)
    monkeypatch.setattr(evaluator_module, "SAVE_EVERY_SECONDS", 0)
    monkeypatch.setattr(Progress, "record", die_now_and_then)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            attack(8, storage)
    resumed = attack(8, storage)
    assert np.isfinite(whole.distances()).all()
    np.testing.assert_array_equal(resumed.distances(), whole.distances())
    np.testing.assert_array_equal(resumed.store.read(), whole.store.read())


@pytest.mark.exhaustive
def test_the_verdict_is_never_weaker_than_fasts():
    model, images, labels = hard_models.build(hard_models.HARD["tanh(20x)"])
    found = arobust.evaluate(model, images[:32], labels[:32], eps={"l2": 0.45}, suite=["fast", "distance"])
    assert not (found.correct["distance_l2"] & ~found.correct["fast_l2"]).any()
    np.testing.assert_array_equal(found.correct["distance_l2"], found.distances["l2"] > 0.45)
