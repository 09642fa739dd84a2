"""The threats with parameters, against known values. Each has two renderers, which must agree."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from arobust.attacks.threats import BALLS, L0, THREATS, threat_model
from arobust.attacks.threats.recolor import Recolor, to_luv
from arobust.attacks.threats.rotation import Rotation
from arobust.attacks.threats.stadv import StAdv
from arobust.errors import UserError

PARAMETRIC = [kind(kind.default_eps) for name, kind in THREATS.items() if name not in BALLS]
WHITE, PHOTO = np.ones((32, 32, 3), np.float32), np.random.default_rng(0).random((32, 32, 3), np.float32)
apply = jax.jit(lambda threat, parameters, image: threat.apply(parameters, image))


def both(threat, parameters, image):
    parameters = np.asarray(parameters, np.float32)
    return np.stack([apply(threat, parameters, image), threat.redraw(parameters.astype(float), image.astype(float))])


@pytest.mark.parametrize(("pose", "mean"), [((0, 1.5, 0), 0.953125), ((30, 0, 0), 0.845402), ((30, 3, 3), 0.804641)])
def test_a_pose_leaves_so_much_of_a_white_image(pose, mean):
    np.testing.assert_allclose(both(Rotation(30.0), pose, WHITE).mean((1, 2, 3)), mean, atol=1e-5)


def test_a_pose_turns_counter_clockwise_and_shifts_right_and_down():
    np.testing.assert_allclose(both(Rotation(90.0), (90, 0, 0), PHOTO), [np.rot90(PHOTO)] * 2, atol=1e-5)
    np.testing.assert_allclose(both(Rotation(30.0), (0, 3, 1), PHOTO)[:, 1:, 3:], [PHOTO[:-1, :-3]] * 2, atol=1e-6)


def test_the_grid_has_the_published_poses():
    poses = Rotation.grid * Rotation(30.0).limits((32, 32, 3))
    shifts = (-3, -1.5, 0, 1.5, 3)
    assert sorted(map(tuple, poses.round(4))) == [(a, x, y) for a in range(-30, 31, 2) for x in shifts for y in shifts]
    np.testing.assert_allclose(Rotation(30.0).limits((224, 224, 3)), [30, 21, 21])


def test_a_flow_moves_a_ramp_by_four_fifths_of_a_pixel():
    ramp = WHITE * np.arange(32, dtype=np.float32)[:, None] / 31
    moved = both(StAdv(0.05), np.broadcast_to([0.05, 0], (32, 32, 2)), ramp)
    np.testing.assert_allclose(moved[:, :, 10], 10.8 / 31, atol=1e-6)
    np.testing.assert_allclose(moved[:, :, 31], 0.5, atol=1e-6)


def test_colours_have_their_known_coordinates():
    luv = to_luv(np.float32([[[1, 0, 0], [0.5, 0.5, 0.5]]]))[0]
    expected = [[0.5323, 1.3754, 0.6889], [0.5339, 0.5002, 0.5001]]
    np.testing.assert_allclose(luv / np.array([100, 200, 200]) + np.array([0, 0.5, 0.5]), expected, atol=1e-4)
    lighter = both(Recolor(0.06), np.broadcast_to([0.06, 0, 0], (16, 32, 32, 3)), WHITE / 2)
    np.testing.assert_allclose(lighter, 0.5606, atol=2e-4)


@pytest.mark.parametrize("threat", PARAMETRIC, ids=lambda threat: threat.name)
def test_zeros_change_nothing_and_the_renderers_agree_on_random_parameters(threat):
    image = PHOTO[:20].copy()
    image[:2], image[2:4], image[4:6] = 0, 1, (1, 0, 0)
    limits = threat.limits(image.shape)
    np.testing.assert_allclose(both(threat, 0 * limits, image), [image] * 2, atol=1e-4)
    parameters = limits * np.random.default_rng(1).uniform(-1, 1, limits.shape)
    ours, verifys = both(threat, parameters, image)
    assert np.abs(ours - verifys).max() < 1e-4 < 0.05 < np.abs(ours - image).max()
    assert threat.allows(parameters, image.shape) and not threat.allows(1.001 * limits, image.shape)
    slope = jax.jit(jax.grad(lambda parameters: threat.apply(parameters, image).sum()))
    assert all(jnp.isfinite(slope(each.astype(np.float32))).all() for each in (0 * limits, parameters))


def test_l0_keeps_exactly_so_many_values_and_leaves_the_rest_bit_for_bit():
    image = np.full((4, 4, 3), 0.5, np.float32)
    for point in (image + 0.25, PHOTO[:4, :4] * 3 - 1):  # with ties, and outside the box
        projected = np.asarray(L0(5.0).project(point, image))
        assert (projected != image).sum() == 5 and L0(5.0).contains(projected, image)
        assert not L0(4.0).contains(projected, image)


@pytest.mark.parametrize(
    ("name", "eps", "why"),
    [("l0", 0.5, "whole"), ("rotation", 200, "180"), ("stadv", 2, "pixel"), ("recolor", 6, "0.06")],
)
def test_a_radius_in_the_wrong_unit_is_refused(name, eps, why):
    with pytest.raises(UserError, match=why):
        threat_model(name, eps, among=THREATS)
