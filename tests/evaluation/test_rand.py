"""The suite `rand`, and the warnings for randomised models under other suites."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from scipy import stats

import arobust
from arobust.adapters.kinds import adapt
from arobust.attacks import losses
from arobust.attacks.base import Trial, example_keys
from arobust.attacks.threats import Linf
from arobust.cli import main
from arobust.evaluation import suites
from arobust.evaluation.engine import eot
from arobust.evaluation.evaluator import Evaluator
from tests.commands.helpers import NearestMean, exactly_robust, read, run_untrained
from tests.helpers import GRAY, ZERO, W, example_from_the_manual, linear

pytestmark = pytest.mark.usefixtures("one_device")


def copies(count):
    return GRAY.repeat(count, 0), ZERO.repeat(count)


def test_the_untargeted_dlr_loss():
    assert [losses.untargeted_dlr(jnp.array([4.0, 3, 1, 0]), label) for label in (0, 1)] == pytest.approx(
        [-1 / 3, 1 / 3]
    )


@pytest.mark.slow
def test_the_mean_of_twenty_draws_has_the_wrong_sign_as_rarely_as_it_should():
    def model(images, key):
        return (1 + 3 * jax.random.rademacher(key, (len(images),))) * (images.sum((1, 2, 3)) - 1)

    images, labels = np.full((4000, 2, 2, 1), 0.25, np.float32), np.zeros(4000, np.int32)
    [column] = suites.find("rand").columns(Linf(0.1), 2)
    trials = Trial(images, labels, labels, example_keys(jax.random.PRNGKey(0), np.arange(4000)))
    slots = SimpleNamespace(trial=trials, state=SimpleNamespace(point=images))
    total, _ = eot.mean_feedback(
        adapt(model, images.shape, randomised=True), column.stages[0].attack, slots, None, labels
    )
    assert (total.gradient[:, 0, 0, 0] < 0).mean() == pytest.approx(0.0577, abs=0.011)  # three standard errors


@pytest.mark.slow
def test_a_model_that_ignores_its_input_scores_its_odds():
    def model(images, key):
        return jnp.where(jax.random.bernoulli(key, 0.7), -1.0, 1.0) + 0 * images.sum((1, 2, 3))

    found = arobust.evaluate(
        model, np.zeros((2000, 1, 2, 1)), ZERO.repeat(2000), eps={"linf": 0.1}, suite="rand", batch_size=2000
    )
    assert found.accuracy["rand_linf"] == found.accuracy["clean"] == pytest.approx(0.7, abs=0.03)


@pytest.mark.slow
@pytest.mark.parametrize(("norm", "dual", "reach"), [("linf", 1, 1), ("l2", 2, 1), ("l1", np.inf, 5 / 6)])
@pytest.mark.usefixtures("optimised")
def test_a_noisy_linear_model_breaks_at_its_closed_form_radius(norm, dual, reach):
    """The accuracy is the chance that the noise does not use up what the best attack leaves of the margin of 0.35.

    In L1, APGD's median run gains only 5/6 of what the best attack does on this model, even without noise.
    """
    model, radius = (
        example_from_the_manual("randomised").with_noise(linear, 0.01),
        0.35 / np.linalg.norm(W.ravel(), dual),
    )
    for share in (0.7, 0.9, 1.3):
        found = arobust.evaluate(model, *copies(64), eps={norm: share * radius}, suite="rand", batch_size=64)
        bounds = stats.norm.cdf(0.35 * (1 - share * np.array([1, reach])) / (0.01 * np.linalg.norm(W)))
        low, high = bounds + np.array([-1, 1]) * (0.02 + 3 * np.sqrt(bounds * (1 - bounds) / 64))
        assert low <= found.accuracy[f"rand_{norm}"] <= high
        assert not found.warnings


@pytest.mark.slow
def test_verdicts_do_not_depend_on_the_batch_size():
    model = example_from_the_manual("randomised").with_noise(linear, 0.01)
    first, second = (
        arobust.evaluate(model, *copies(12), eps={"linf": 0.05}, suite="rand", batch_size=n) for n in (5, 12)
    )
    assert first.robust.tolist() == second.robust.tolist() and 0 < first.robust.sum() < 12


def test_a_model_that_ignores_its_key_is_flagged():
    [warning] = Evaluator.start(
        lambda images, key: linear(images), *copies(8), batch_size=8, seed=0, randomised=True
    ).warnings
    assert "does not seem to be randomised" in warning


class Noisy(NearestMean):
    def __init__(self, rngs):
        super().__init__()
        self.rngs = rngs

    def __call__(self, images):
        return super().__call__(images + 0.01 * jax.random.normal(self.rngs.noise(), images.shape))


@pytest.mark.slow
def test_the_commands_run_and_verify_it(tmp_path):
    assert run_untrained(tmp_path, f"--config.model.name={__name__}:Noisy", "--config.eval.suite=rand") == 0
    results = read(tmp_path / "results.json")
    assert (
        results["accuracy"]["rand_linf"] == pytest.approx(exactly_robust(0.1), abs=2 / 32) and not results["warnings"]
    )
    assert main(["verify", f"--workdir={tmp_path}"]) == 0
    assert isinstance(arobust.load_model(tmp_path).rngs, nnx.Rngs)
