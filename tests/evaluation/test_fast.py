"""The suite `fast` must not be fooled by a gradient that misleads, nor cry wolf at one that does not."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import arobust
from arobust.attacks.threats import THREATS, Linf
from arobust.evaluation import diagnostics, masking
from arobust.evaluation.engine.progress import Progress, Storage
from arobust.evaluation.evaluator import Evaluator
from arobust.evaluation.suite_runner import run_columns
from arobust.evaluation.suites import fast
from arobust.runtime import devices
from benchmarks import hard_models
from benchmarks.fast_on_hard_models import compare
from tests.helpers import GRAY, ZERO, Linear, W
from tests.rotation import in_rotation

pytestmark = pytest.mark.usefixtures("one_device")

MODELS = hard_models.HONEST | hard_models.HARD
MISLED = "the loss did not move as the gradient predicted"


# It breaks at the same radius as the usual kernel, but has too many entries for a random corner to get there.
# It has no zeros, or the check would try a brighter copy, which breaks it too.
DENSE = np.pad(np.full((6, 6, 3), 7 / 108, np.float32), [(1, 1), (1, 1), (0, 0)], constant_values=1e-6)


def evaluate(model, images=GRAY, eps=0.072):
    return arobust.evaluate(model, images, ZERO.repeat(len(images)), eps={"linf": eps}, suite="fast", batch_size=8)


def honest_then_masked(honest, masked):
    """Images for `Linear`. The honest ones break at a radius of 0.15, and the masked ones at 0.05."""
    far = GRAY - np.float32(0.1) * (DENSE > 1e-3)
    far[0, 0, 0, 0] = 0
    return np.concatenate([far.repeat(honest, 0), GRAY.repeat(masked, 0)])


@pytest.mark.slow
@pytest.mark.parametrize(("honest", "masked"), [(127, 1), (32, 96)])
def test_masked_images_are_found_behind_honest_ones(honest, masked):
    found = evaluate(Linear(DENSE, gradient=-0.001), honest_then_masked(honest, masked))
    assert found.robust.tolist() == [True] * honest + [False] * masked
    assert any(f"{MISLED} for" in warning for warning in found.warnings)
    assert found.forward_passes < 1000 * honest + 10_000 * masked  # Square alone takes 5,000 for a survivor


@pytest.mark.slow
def test_a_false_gradient_is_reported_even_where_nothing_breaks():
    honest, masked = (evaluate(Linear(gradient=gradient), eps=0.02) for gradient in (1, -1))
    assert honest.robust[0] and honest.warnings == []
    assert masked.robust[0] and MISLED in masked.warnings[0]
    assert masked.forward_passes > 5000 > honest.forward_passes


@pytest.mark.parametrize(
    ("options", "eps"),
    [pytest.param({}, 1e-7, marks=pytest.mark.slow), ({"scale": 1e-6}, 0.04), ({"scale": 1e6}, 0.04)],
)
def test_rounding_error_and_the_scale_of_the_logits_raise_no_alarm(options, eps):
    assert evaluate(Linear(**options), eps=eps).warnings == []


@pytest.mark.slow
def test_the_probe_catches_what_the_check_lets_through(monkeypatch):
    monkeypatch.setattr(masking, "FAILING_ERRORS", np.full(2, np.inf))
    found = evaluate(Linear(DENSE, gradient=-1), eps=0.02)
    assert found.forward_passes > 5000 and "black-box" in found.warnings[0]


@pytest.mark.slow
@pytest.mark.parametrize("norm", ["linf", "l2", "l1"])
@pytest.mark.parametrize("name", MODELS)
def test_the_check_picks_out_the_flawed_images_of_the_hard_models(name, norm):
    """It runs only the check, which is quick. Whatever that picks out gets AutoAttack's own trials."""
    evaluator = Evaluator.start(*hard_models.build(MODELS[name]), batch_size=None, seed=0)
    [column] = fast.columns(THREATS[norm](hard_models.RADII[norm]), evaluator.classes)
    stages = tuple(stage for stage in column.stages if stage.name == masking.CHECK)
    progress = evaluator.attack(dataclasses.replace(column, stages=stages))
    masked_examples = masking.masked_examples(progress)
    flawed = (evaluator.driver.images[:, 0, 0, 0] == 1) & (name in hard_models.HARD)
    assert not masked_examples[~flawed].any()
    assert (flawed & progress.unbroken & ~masked_examples).sum() <= hard_models.EXAMPLES // 100
    assert masking.misled(progress).any() == (name in hard_models.HARD)


@pytest.mark.parametrize(("name", "norm"), in_rotation(itertools.product(MODELS, hard_models.RADII), 2))
@pytest.mark.usefixtures("optimised")
def test_fast_matches_autoattack_and_warns_of_the_hard_models_only(name, norm):
    found = compare(MODELS[name], norm, shuffle=1)
    assert found.fast <= found.autoattack + hard_models.EXAMPLES // 100
    assert found.warned == (name in hard_models.HARD)


def before_autoattack(model, images, threat, labels):
    """Returns the progress of `fast` without AutoAttack's stages and the probe, which take long to compile."""
    evaluator = Evaluator.start(model, images, labels, batch_size=len(images), seed=0)
    [column] = fast.columns(threat, evaluator.classes)
    stages = tuple(stage for stage in column.stages[:-5] if stage.name != masking.PROBE)
    return evaluator.attack(dataclasses.replace(column, stages=stages))


def behind_dead_zone(kernel, zone, images):
    """A linear model that sees only how far values lie outside the `zone`, and a tenth of its first pixel."""
    outside = images - jnp.clip(images, *zone)
    return 0.35 - (kernel * outside).sum((1, 2, 3)) - 0.1 * (images[:, 0, 0, 0] - 0.5)


# The pixels of W lie 0.3 from the edge. In Linf all of them must cross it, and otherwise only the heaviest does best.
DEAD_ZONE_RADII = {"linf": 2.45 / 7.1, "l2": 1.25 / 9.01**0.5, "l1": 1.25 / 3}


@pytest.mark.parametrize("norm", ["linf", *(pytest.param(norm, marks=pytest.mark.slow) for norm in ("l2", "l1"))])
def test_a_dead_zone_is_crossed_at_its_closed_form_radius(norm):
    for level, sign, zone in (0.0, 1, (-1, 0.3)), (1.0, -1, (0.7, 2)), (0.5, -1, (0.2, 0.6)):
        model = jax.tree_util.Partial(behind_dead_zone, sign * W, np.float32(zone))
        image = np.where(W > 0, np.float32(level), GRAY)
        for share in (0.99, 1.01):
            threat = THREATS[norm](share * DEAD_ZONE_RADII[norm])
            progress = before_autoattack(model, image, threat, ZERO + 1)
            assert progress.unbroken[0] == (share < 1)
            if share < 1 and level != 0.5:  # In the middle, the gradient of the far side may show APGD the way.
                assert masking.in_dead_zone(progress)[0]


def trained_behind(threshold):
    """Returns a small MLP that was trained on `relu(digits - threshold)`."""

    def network(weights, images):
        pixels = jax.nn.relu(images - threshold).reshape(len(images), -1) - 0.3
        return jax.nn.relu(pixels @ weights[0] + weights[1]) @ weights[2] + weights[3]

    def loss(weights):
        return optax.softmax_cross_entropy_with_integer_labels(network(weights, images[:600]), labels[:600]).mean()

    def step(_, carry):
        updates, state = adam.update(jax.grad(loss)(carry[0]), carry[1])
        return optax.apply_updates(carry[0], updates), state

    (images, labels), adam = arobust.load_data("digits", "train"), optax.adam(1e-2)
    first, second = map(jax.random.normal, jax.random.split(jax.random.key(0)), [(192, 64), (64, 10)])
    weights = [0.03 * first, jnp.zeros(64), 0.1 * second, jnp.zeros(10)]
    return jax.tree_util.Partial(network, jax.lax.fori_loop(0, 60, step, (weights, adam.init(weights)))[0])


@pytest.mark.slow
def test_behind_a_threshold_the_survivors_are_those_of_an_adaptive_attack():
    """Of these 256 digits that attack leaves 192, and AutoAttack 196."""
    floor, eps = 0.07, 0.08
    model, (images, labels) = trained_behind(floor), arobust.load_data("digits", examples=256)
    progress = before_autoattack(model, images, Linf(eps), labels)

    @jax.jit
    def adaptive_step(points, target):
        """Takes a step of PGD in which no pixel ever falls to the floor."""
        gradient = jax.grad(lambda x: (model(x)[:, target] - model(x)[np.arange(len(x)), labels]).sum())(points)
        low, high = np.maximum(images - eps, floor + 1e-6), np.minimum(images + eps, 1)
        return jnp.clip(points + 0.02 * jnp.sign(gradient), low, high)

    survives = model(images).argmax(1) == labels
    for target in range(10):
        points = images
        for _ in range(30):
            points = adaptive_step(points, target)
        survives &= model(points).argmax(1) == labels
    assert progress.unbroken.tolist() == survives.tolist()
    assert progress.stages[masking.WAKE].broken.any()
    [column] = fast.columns(Linf(eps), 10)
    assert any("dead zone" in text for text in diagnostics.of_column(column, progress, [column], collapsed=False))


def blind_but_sound(images):
    """Has zero gradients from a crop, a stride, max-pooling, and ReLUs after convolutions."""
    rng = np.random.default_rng(0)
    pooled = nnx.max_pool(images[:, :4, 1:7], (2, 2), (2, 2))
    stem = jax.nn.relu(images[:, 4::2, ::2] @ rng.standard_normal((1, 16)) + rng.standard_normal(16))
    features = jnp.hstack([part.reshape(len(images), -1) for part in (pooled, stem)])
    return features @ rng.standard_normal((features.shape[1], 10))


@pytest.mark.parametrize("norm", ["linf", pytest.param("l1", marks=pytest.mark.slow)])
def test_pixels_that_rightly_have_no_gradient_are_not_taken_for_a_dead_zone(norm):
    images = hard_models.build(hard_models.Flaws())[1][:32]
    evaluator = Evaluator.start(blind_but_sound, images, blind_but_sound(images).argmax(1), batch_size=32, seed=0)
    [column] = fast.columns(THREATS[norm]({"linf": 0.01, "l1": 0.2}[norm]), evaluator.classes)
    stages = tuple(stage for stage in column.stages if stage.name == masking.CHECK)
    progress = evaluator.attack(dataclasses.replace(column, stages=stages))
    assert progress.unbroken.sum() > 16 and not masking.partly_blind(progress).any()


@pytest.mark.parametrize(("name", "norm"), in_rotation(itertools.product(hard_models.DEAD_ZONES, hard_models.RADII), 1))
@pytest.mark.usefixtures("optimised")
def test_fast_leaves_no_more_than_autoattack_behind_a_dead_zone(name, norm):
    found = compare(hard_models.DEAD_ZONES[name], norm, shuffle=1)
    assert found.fast <= found.autoattack


def mixed_evaluation(batch_size=8, device_count=1, storage=None):
    model = Linear(DENSE, gradient=-1)
    images, mesh = honest_then_masked(9, 1), devices.data_mesh(jax.devices()[:device_count])
    evaluator = Evaluator.start(model, images, ZERO.repeat(10), batch_size=batch_size, seed=0, mesh=mesh)
    found = run_columns(evaluator, fast.columns(Linf(0.072), evaluator.classes), lambda column: storage)
    assert found.robust.tolist() == [True] * 9 + [False] and found.warnings
    return found.adversarial["fast_linf"], found.warnings


@pytest.mark.parametrize(
    "stage", [masking.CHECK, *(pytest.param(name, marks=pytest.mark.slow) for name in (masking.PROBE, "apgd-t"))]
)
def test_an_interrupted_evaluation_ends_as_an_unbroken_one_does(stage, tmp_path, monkeypatch):
    record, storage, seen = Progress.record, Storage(tmp_path / "progress.npz", tmp_path / "images.npy", 1e6), []

    def interrupt_once(progress, name, *arguments):
        record(progress, name, *arguments)
        seen.append(name)
        if name == stage and seen.count(stage) == 1:
            progress.save()
            raise KeyboardInterrupt

    expected = mixed_evaluation()
    monkeypatch.setattr(Progress, "record", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        mixed_evaluation(storage=storage)
    np.testing.assert_equal(mixed_evaluation(storage=storage), expected)
    assert seen.count(masking.CHECK) == 10  # so none ran twice


@pytest.mark.slow
@pytest.mark.on_cpu
def test_the_outcome_does_not_depend_on_the_batch_size_or_the_devices():
    np.testing.assert_equal(mixed_evaluation(batch_size=4, device_count=2), mixed_evaluation())
