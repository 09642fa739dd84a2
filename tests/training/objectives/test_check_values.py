"""Each objective's loss at values that came from its authors' code, or were worked from its formula."""

from types import MappingProxyType

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import arobust
from arobust.attacks.base import Trial, example_keys
from arobust.config.schema import AttackSettings, OptimizerSettings, TrainSettings
from arobust.runtime import devices
from arobust.training import objectives
from arobust.training.attacker import Attacker, WarmUp
from arobust.training.objectives.base import Batch, Network
from arobust.training.objectives.eat import Tally
from arobust.training.plan import TrainingPlan
from arobust.training.step import compile_step, initial_state
from tests.helpers import GRAY, ZERO, distances, linear

P, Q = jnp.log(jnp.array([[0.7, 0.2, 0.1]])), jnp.log(jnp.array([[0.3, 0.5, 0.2]]))


class Echo(nnx.Module):
    """Its "images" are the logits."""

    def __call__(self, images):
        return images


def build(method, image_size=32, **options):
    return objectives.build(TrainSettings(method, options), image_size)


def loss(objective, clean, attacked):
    return objective.loss(Network(Echo()), Batch(clean, ZERO, None, None, None, ()), attacked)[0]


def test_mart():
    value, slopes = jax.value_and_grad(lambda *logits: loss(build("mart"), *logits), (0, 1))(P, Q)
    assert value == pytest.approx(2.509884, abs=1e-5)
    np.testing.assert_allclose(np.ravel(slopes), [0.2094, -0.1664, -0.0430, -1.7199, 1.5399, 0.1800], atol=1e-4)


def test_trades():
    assert loss(build("trades"), P, Q) == pytest.approx(-np.log(0.7) + 6 * 0.340536, abs=1e-5)


def test_ramp_pairs_only_images_that_are_right_under_linf():
    assert loss(build("ramp"), P, (Q, P, Q)) == pytest.approx(1.885044, abs=1e-5)
    assert loss(build("ramp"), P, (P, Q, Q)) == pytest.approx(-np.log(0.3), abs=1e-5)


@pytest.mark.parametrize(
    ("attacked", "broken", "linf"), [((100, 200), (55, 80), 0.578947), ((100, 0), (55, 0), 0.5), ((9, 9), (0, 0), 0.5)]
)
def test_eat_prefers_the_norm_that_breaks_more(attacked, broken, linf):
    assert Tally(jnp.array(attacked), jnp.array(broken)).chances.tolist() == pytest.approx([linf, 1 - linf], abs=1e-6)


def attacker():
    trials = Trial(GRAY, ZERO, ZERO, example_keys(jax.random.key(0), jnp.arange(1)))
    return Attacker(linear, trials, AttackSettings(steps=10), WarmUp(jnp.int32(1), 1), microbatches=1)


@pytest.mark.slow
def test_max_takes_the_norm_of_highest_loss():
    """At these radii the linear model loses 0.7 in Linf, 0.7746 in L2 and 0.75 in L1."""
    worst = jax.jit(lambda: build("max", linf=0.1, l2=0.2, l1=0.25).attack(attacker(), None))()
    assert 0.35 - linear(worst)[0, 0] == pytest.approx(0.7746, abs=1e-4)


@pytest.mark.slow
def test_eat_draws_by_its_tally_and_adds_to_it():
    eat, tally = build("eat", linf=0.01, l1=0.25), Tally(jnp.uint32([10, 10]), jnp.uint32([2, 8]))

    def step(key):
        batch = Batch(GRAY, ZERO, None, key, None, tally)
        attacked = eat.attack(attacker(), batch)
        return attacked[1].images[0], eat.update(batch, attacked, P)

    images, tallies = jax.jit(jax.vmap(step))(jax.random.split(jax.random.key(0), 200))
    in_l1 = distances(images, GRAY, "linf") > 0.02
    assert in_l1.mean() == pytest.approx(0.8, abs=0.08)
    np.testing.assert_array_equal(tallies.attacked, np.where(in_l1[:, None], [10, 11], [11, 10]))
    np.testing.assert_array_equal(tallies.broken, np.where(in_l1[:, None], [2, 9], [2, 8]))  # only L1 breaks it


def test_a_second_attack_is_a_restart_and_radii_steer_the_default_one():
    class InL2(arobust.Objective):
        radii = MappingProxyType({"l2": 0.5})

    one = attacker()
    first, second = jax.jit(lambda: [InL2().attack(one, None) for _ in range(2)])()
    assert distances(np.vstack([first, second]), GRAY, "l2") == pytest.approx(0.5, abs=0.01)
    assert distances(first, second, "l2") > 0.1


class Diagonal(nnx.Module):
    def __init__(self):
        self.kernel = nnx.Param(jnp.diag(jnp.array([3.0, 4.0])))

    def __call__(self, images):
        return images[:, 0, 0, :2] @ self.kernel[...].T


@pytest.mark.parametrize("start_epoch", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_awp_steps_from_the_perturbed_weights(start_epoch):
    train = TrainSettings("vanilla", awp_gamma=0.01, awp_start_epoch=start_epoch, batch_size=1)
    sgd = OptimizerSettings("sgd", learning_rate=0.1, warmup_fraction=0, weight_decay=5e-4)
    plan, mesh = TrainingPlan(0, 1, train, sgd, AttackSettings(), 1, 2), devices.data_mesh(jax.devices()[:1])
    image = np.uint8([[[[153, 204, 0]]]])
    state, metrics = compile_step(Diagonal(), plan, mesh)(initial_state(Diagonal(), plan, mesh), image, ZERO)
    assert metrics["loss"] == pytest.approx(1.620417 if start_epoch else 1.677531, abs=1e-5)
    if not start_epoch:
        np.testing.assert_allclose(state.params["kernel"], [[3.048641, 0.065055], [-0.048791, 3.934745]], atol=2e-6)


@pytest.mark.parametrize(
    ("image_size", "radii"), [(8, [0.2, 1, 4]), (32, [8 / 255, 0.5, 12]), (224, [4 / 255, 2, 255])]
)
def test_the_usual_radii(image_size, radii):
    assert list(build("max", image_size).radii.values()) == radii
    assert build("eat", image_size, l1="6").radii == {"linf": radii[0], "l1": 6}


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("marts", {}, "Did you mean 'mart'"),
        ("pgd", {"beta": 1}, "unexpected keyword argument 'beta'"),
        ("trades", {"trades_beta": 1}, "cannot be set"),
        ("mart", {"beta": "six"}, "train.options.beta must be a number"),
        ("max", {"linf": 8}, "Did you mean 8/255"),
        ("eat", {"norms": "linf,l2,l1"}, "must name two of"),
        ("ramp", {"l1_steps": 0}, "l1_steps must be"),
        ("tests.helpers:TinyNet", {}, "must be a subclass of arobust.Objective"),
        ("nowhere:Loss", {}, "Cannot import the objective"),
    ],
)
def test_mistakes_are_refused(method, options, message):
    with pytest.raises(arobust.UserError, match=message):
        build(method, **options)
