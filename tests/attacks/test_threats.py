import jax
import numpy as np
import pytest
from scipy import optimize

from arobust import UserError
from arobust.attacks.threats import CONVEX_BALLS, L1, THREATS, Linf, threat_model
from arobust.attacks.thresholds import kth_largest
from tests.helpers import assert_feasible, distances


def images_and_points(seed, shape=(12, 32, 32, 3)):
    """A fifth of the pixels lie on the walls of the box, and the points lie at distances of every size."""
    rng = np.random.default_rng(seed)
    images = rng.uniform(-0.1, 1.1, shape).clip(0, 1).astype(np.float32)
    scales = 10 ** rng.uniform(-5, 1, (shape[0], 1, 1, 1))
    return images, (images + scales * rng.standard_normal(shape)).astype(np.float32)


@jax.jit
def project(threat, points, images):
    return jax.vmap(threat.project)(points, images)


@jax.jit
def contains(threat, points, images):
    return jax.vmap(threat.contains)(points, images)


@jax.jit
def sample(threat, images):
    return jax.vmap(threat.sample)(jax.random.split(jax.random.key(0), len(images)), images)


@pytest.mark.parametrize("norm", CONVEX_BALLS)
@pytest.mark.parametrize("eps", [0.0, 1e-5, 1e-3, 8 / 255, 0.9, 12.0])
def test_projections_and_samples_are_feasible(norm, eps):
    threat, (images, points) = THREATS[norm](eps), images_and_points(0)
    for found in (project(threat, points, images), sample(threat, images)):
        assert_feasible(found, images, norm, eps)
        assert np.all(contains(threat, found, images))
        if eps == 0:
            np.testing.assert_array_equal(found, images)


@pytest.mark.parametrize("norm", CONVEX_BALLS)
def test_rounding_cannot_add_up_to_leave_the_ball(norm):
    images = np.full((12, 32, 32, 3), 0.75, np.float32)
    for eps in np.geomspace(1e-4, 0.1, 20):
        assert_feasible(project(THREATS[norm](eps), images + 0.2, images), images, norm, eps)


@pytest.mark.parametrize("norm", CONVEX_BALLS)
def test_a_feasible_point_stays_where_it_is(norm):
    images, _ = images_and_points(1)
    inside = sample(THREATS[norm](0.25), images)
    assert distances(inside, images, norm).min() > 0
    np.testing.assert_allclose(project(THREATS[norm](0.5), inside, images), inside, atol=1e-7)


@pytest.mark.parametrize("norm", CONVEX_BALLS)
def test_contains_refuses_what_is_outside_the_ball_or_the_box(norm):
    threat, image = THREATS[norm](0.1), np.array([[[0.5, 0.98]]], np.float32)
    verdicts = [threat.contains(image + np.float32(d), image) for d in ([0.1, 0], [0.1001, 0], [0, 0.03], [np.nan, 0])]
    assert verdicts == [True, False, False, False]


def test_l1_projection_of_a_worked_example():
    image = np.array([[[0.9, 0.5, 0.5]]], np.float32)
    np.testing.assert_allclose(
        L1(0.4).project(image + np.float32([0.6, -0.4, 0.2]), image)[0, 0], [1, 0.25, 0.55], atol=1e-6
    )


@pytest.mark.parametrize(("threat", "seed"), [(Linf(0.1), 0), (L1(0.5), 1), (L1(5.0), 2)])
def test_exact_projections_are_optimal(threat, seed):
    """p is the projection of v if no feasible q has (v - p).(q - p) > 0. A linear program finds the best q."""
    images, points = images_and_points(seed, (20, 4, 4, 3))
    found = np.asarray(project(threat, points, images))
    for x, v, p in zip(*(array.reshape(20, -1).astype(float) for array in (images, points, found)), strict=True):
        room = np.concatenate([1 - x, x])  # q = x + up - down
        if threat.name == "linf":
            limits = {"bounds": [(0, min(r, threat.eps)) for r in room]}
        else:
            limits = {"bounds": [(0, r) for r in room], "A_ub": np.ones((1, 96)), "b_ub": [threat.eps]}
        best = -optimize.linprog(np.concatenate([p - v, v - p]), **limits).fun
        assert best - (v - p) @ (p - x) <= 1e-5 * (1 + np.abs(v - p).max())


def test_l1_projection_leaves_unmoved_pixels_exactly():
    images, _ = images_and_points(3)
    noise = np.random.default_rng(3).standard_normal(images.shape, np.float32)
    assert (project(L1(1.0), images + noise, images) != images).sum(axis=(1, 2, 3)).max() < 20


@pytest.mark.parametrize("norm", CONVEX_BALLS)
@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_an_ascent_step_has_its_size_whatever_the_gradients(norm, scale):
    threat, point = THREATS[norm](1.0), np.full((4, 4, 3), 0.5, np.float32)
    gradient = np.random.default_rng(0).standard_normal(point.shape, np.float32)
    step = threat.ascent(gradient * np.float32(scale), point, 0.5)
    assert threat.norm(step) == pytest.approx(0.5, rel=1e-5)
    assert (step * gradient >= 0).all()
    assert (threat.ascent(0 * gradient, point, 0.5) == 0).all()


def test_kth_largest_is_what_sorting_gives():
    values = np.abs(np.random.default_rng(0).standard_cauchy(100)).astype(np.float32).round(1)
    found = jax.vmap(kth_largest, (None, 0))(values, np.arange(1, 101))
    np.testing.assert_array_equal(found, np.sort(values)[::-1])


def test_radii_are_read_in_pixel_units():
    assert threat_model("linf", "8/255").eps == 8 / 255
    assert threat_model("l2", 8).eps == 8
    with pytest.raises(UserError, match="8/255"):
        threat_model("linf", 8)
    for bad in (-0.1, float("nan"), "eight", None, "1/0"):
        with pytest.raises(UserError, match="radius"):
            threat_model("l2", bad)
