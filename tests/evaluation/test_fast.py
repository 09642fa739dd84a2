"""The suite `fast` must not be fooled by a gradient that misleads, nor cry wolf at one that does not."""

import dataclasses
import itertools

import jax
import numpy as np
import pytest

import arobust
from arobust.attacks.threats import THREATS, Linf
from arobust.evaluation import masking
from arobust.evaluation.curves import accuracy_curve
from arobust.evaluation.engine.progress import Progress, Storage
from arobust.evaluation.evaluator import Evaluator
from arobust.evaluation.suite_runner import run_columns
from arobust.evaluation.suites import fast
from arobust.runtime import devices
from benchmarks import hard_models
from benchmarks.fast_on_hard_models import compare
from tests.helpers import GRAY, ZERO, Linear
from tests.rotation import in_rotation

pytestmark = pytest.mark.usefixtures("one_device")

MODELS = hard_models.HONEST | hard_models.HARD
MISLED = "the loss did not move as the gradient predicted"


# It breaks at the same radius as the usual kernel, but has too many entries for a random corner to get there.
DENSE = np.pad(np.full((6, 6, 3), 7 / 108, np.float32), [(1, 1), (1, 1), (0, 0)])


def evaluate(model, images=GRAY, eps=0.072):
    return arobust.evaluate(model, images, ZERO.repeat(len(images)), eps={"linf": eps}, suite="fast", batch_size=8)


def honest_then_masked(honest, masked):
    """Images for `Linear`. The honest ones break at a radius of 0.15, and the masked ones at 0.05."""
    far = GRAY - np.float32(0.1) * (DENSE > 0)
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
def test_a_curve_reports_masked_gradients_once():
    honest, masked = (
        accuracy_curve(Evaluator.start(Linear(gradient=gradient), GRAY, ZERO, batch_size=8, seed=0), Linf(0.048))
        for gradient in (1, -1)
    )
    assert honest.correct[:, 0].tolist() == [True] * 5 + [False] * 2 and honest.warnings == ()
    assert sum(warning.startswith(f"curve_linf: {MISLED} for 1 images") for warning in masked.warnings) == 1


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
