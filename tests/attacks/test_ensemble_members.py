"""APGD, FAB and Square, each on its own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize

from arobust.attacks import losses
from arobust.attacks.apgd import apgd
from arobust.attacks.base import Feedback, Trial
from arobust.attacks.fab import Fab, step_to_plane
from arobust.attacks.square import square
from arobust.attacks.threats import CONVEX_BALLS, L1, THREATS, Linf
from arobust.evaluation.engine.stages import Column, Stage, likeliest, untargeted
from arobust.evaluation.evaluator import Evaluator
from tests.helpers import ORDERS, assert_feasible, breaking_radii, random_linear
from tests.rotation import in_rotation


def trajectory(attack, image, feedback, rounds):
    """The states that an attack goes through, when `feedback(point, round)` answers for the model."""
    trial = Trial(image, 0, 0, jax.random.key(0))

    def advance(state, index):
        return attack.update(state, trial, feedback(state.point, index)), state

    return jax.jit(lambda: jax.lax.scan(advance, attack.init(trial), jnp.arange(rounds))[1])()


def test_the_targeted_dlr_loss():
    logits, trial = jnp.array([1.0, 5.0, 4.0, 0.0, 2.0]), Trial(None, 1, 4, None)
    assert apgd(Linf(0.1), 100).loss(logits, trial) == pytest.approx((2 - 5) / (5 - (2 + 1) / 2))
    np.testing.assert_allclose(jax.grad(losses.spread)(logits), [-0.5, 1, 0, 0, -0.5])


@pytest.mark.parametrize(("slope", "halvings"), [(0.0, [22, 41, 57, 70, 80, 87, 93, 99]), (1.0, [])])
def test_apgd_halves_its_step_at_the_checkpoints_where_the_loss_stalls(slope, halvings):
    image = jnp.full((2, 2, 1), 0.5)
    states = trajectory(apgd(Linf(0.1), 100), image, lambda point, i: Feedback(None, slope * i, image), 101)
    assert np.flatnonzero(np.diff(states.step_size)).tolist() == halvings


@pytest.mark.slow
def test_l1_apgd_narrows_through_three_radii():
    image, attack = jnp.full((8, 8, 3), 0.5), apgd(L1(1.0), 100)
    states = trajectory(attack, image, lambda point, i: Feedback(None, point.sum(), image), attack.rounds)
    distances = np.abs(states.point - image).sum(axis=(1, 2, 3))
    assert [distances[start:stop].max() for start, stop in ((0, 31), (31, 62), (62, 103))] == pytest.approx(
        [3, 2, 1], rel=1e-4
    )
    assert np.flatnonzero(jax.vmap(attack.is_last)(states)).tolist() == [102]


@pytest.mark.parametrize(
    ("norm", "step"), [("linf", [-0.1, -0.2, 0.2]), ("l2", [-0.1, -0.24, 0.12]), ("l1", [-0.1, -0.3, 0])]
)
def test_fabs_step_on_a_worked_example(norm, step):
    point, normal, threat = np.float32([0.1, 0.5, 0.5]), np.float32([2, 1, -0.5]), THREATS[norm](1.0)
    step_to = jax.jit(step_to_plane)
    np.testing.assert_allclose(step_to(threat, point, normal, 0.5), step, atol=1e-6)
    np.testing.assert_allclose(step_to(threat, point, normal, 5.0), [-0.1, -0.5, 0.5])  # out of reach
    np.testing.assert_array_equal(step_to(threat, point, 0 * normal, 0.5), 0)


def least_norm(norm, point, normal, height):
    """By a general-purpose solver, over step = up - down."""
    size, room = len(point), np.concatenate([1 - point, point])
    if norm == "l2":
        plane = optimize.LinearConstraint(normal, -height, -height)
        bounds, options = optimize.Bounds(-point, 1 - point), {"ftol": 1e-12}
        return (
            optimize.minimize(lambda d: d @ d, 0 * point, bounds=bounds, constraints=plane, options=options).fun ** 0.5
        )
    sums = np.ones((1, 2 * size)) if norm == "l1" else np.eye(2 * size)
    below = {"A_ub": np.hstack([sums, -np.ones((len(sums), 1))]), "b_ub": np.zeros(len(sums))}
    plane = {"A_eq": [[*normal, *-normal, 0]], "b_eq": [-height]}
    return optimize.linprog([0] * 2 * size + [1], **below, **plane, bounds=[*((0, r) for r in room), (0, None)]).fun


@pytest.mark.parametrize("norm", CONVEX_BALLS)
def test_fabs_step_is_the_shortest(norm):
    rng = np.random.default_rng(0)
    points = rng.uniform(-0.2, 1.2, (30, 12)).clip(0, 1).astype(np.float32)
    normals = rng.standard_normal((30, 12)).round(1).astype(np.float32)  # with ties and zeros
    heights = (normals * (points - rng.random((30, 12)) ** 3)).sum(1).astype(np.float32)  # planes that cut the box
    steps = np.asarray(jax.jit(jax.vmap(step_to_plane, (None, 0, 0, 0)))(THREATS[norm](1.0), points, normals, heights))
    assert (points + steps).min() >= -1e-7 and (points + steps).max() <= 1 + 1e-7
    np.testing.assert_allclose((normals * steps).sum(1), -heights, atol=1e-5)
    expected = [
        least_norm(norm, *case) for case in zip(*(a.astype(float) for a in (points, normals, heights)), strict=True)
    ]
    np.testing.assert_allclose(np.linalg.norm(steps, ORDERS[norm], axis=1), expected, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("norm", CONVEX_BALLS)
@pytest.mark.parametrize("shape", [(8, 40, 1), (32, 30, 3), (24, 24, 3), (4, 4, 3), (1, 5, 3)], ids=str)
def test_square_climbs_inside_the_ball_on_any_rectangle(norm, shape):
    rng = np.random.default_rng(0)
    image, slope = rng.random(shape, np.float32), rng.standard_normal(shape, np.float32)
    attack = square(THREATS[norm](0.1), 5000)
    states = trajectory(attack, image, lambda point, _: Feedback(None, ((point - image) * slope).sum(), None), 250)
    assert_feasible(states.point, image[None], norm, 0.1)
    assert states.best_margin[-1] > max(states.best_margin[1], 0)


@pytest.mark.parametrize("norm", in_rotation(CONVEX_BALLS, 1))
@pytest.mark.parametrize(
    ("name", "build", "targets", "reach"),
    [
        ("apgd-ce", lambda threat: apgd(threat, 100), untargeted(), 0.7),
        ("apgd-t", lambda threat: apgd(threat, 100), likeliest(9), 0.9),
        ("fab-t", lambda threat: Fab(threat, 100), likeliest(9), 0.9),
        ("square", lambda threat: square(threat, 5000), untargeted(), 0.3),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_attack_alone_breaks_a_linear_model_well_within_its_radius(name, build, targets, reach, norm, one_device):
    model, images, labels, weights = random_linear()
    radii = breaking_radii(model(images), weights, norm)
    threat = THREATS[norm](float(np.quantile(radii, 0.8)))
    evaluator = Evaluator.start(model, images, labels, batch_size=None, seed=0)
    unbroken = evaluator.attack(Column(name, threat, (Stage(name, build(threat), targets),))).unbroken
    assert unbroken[radii > threat.eps].all()
    assert (radii < reach * threat.eps).sum() > 4 and not unbroken[radii < reach * threat.eps].any()
