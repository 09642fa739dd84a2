"""Every suite against answers that are known in closed form."""

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import arobust
from arobust.adapters import modules
from arobust.attacks.threats import Linf
from arobust.evaluation.engine.stages import Column
from arobust.evaluation.evaluator import Evaluator
from arobust.evaluation.suites import autoattack
from tests.helpers import GRAY, ZERO, Linear, W, assert_feasible, breaking_radii, linear, random_linear
from tests.rotation import in_rotation

pytestmark = pytest.mark.usefixtures("one_device")

NORMS = ("linf", "l2", "l1")
# Each norm compiles programs of its own.
BY_NORM = ["linf", *(pytest.param(norm, marks=pytest.mark.slow) for norm in ("l2", "l1"))]
# The linear model breaks at 0.05, 0.0904 and 0.1167.
BELOW, ABOVE = {"linf": 0.049, "l2": 0.089, "l1": 0.115}, {"linf": 0.051, "l2": 0.092, "l1": 0.14}
# The same function, from weights that would break at four times those radii if the normalisation were left out.
NORMALISED = {"kernel": W / 4, "bias": 0.35, "mean": 0.5, "std": 0.25}


def accuracies(model, norm, radii, suite):
    return [arobust.evaluate(model, GRAY, ZERO, eps={norm: eps}, suite=suite).accuracy["worst_case"] for eps in radii]


@pytest.mark.parametrize("norm", BY_NORM)
@pytest.mark.parametrize("suite", [pytest.param("autoattack", marks=pytest.mark.slow), "fast"])
@pytest.mark.parametrize("options", [{}, NORMALISED, {"scale": 10_000.0}], ids=["plain", "normalised", "saturated"])
def test_the_ensembles_break_a_linear_model_at_its_radius(suite, options, norm):
    assert accuracies(Linear(**options), norm, (BELOW[norm], ABOVE[norm]), suite) == [1, 0]


def test_normalisation_is_saved_and_loaded_with_the_weights(tmp_path):
    weights = jax.device_get(modules.get_weights(Linear(**NORMALISED)))
    save_file(weights, tmp_path / "normalised.safetensors")
    modules.set_weights(model := Linear(), load_file(tmp_path / "normalised.safetensors"))
    assert accuracies(model, "linf", (0.049, 0.051), "fast") == [1, 0]


@pytest.mark.parametrize("norm", BY_NORM)
def test_pgd_on_a_linear_model(norm):
    assert accuracies(Linear(), norm, (BELOW[norm], 0.1 if norm == "linf" else 0.14), "pgd") == [1, 0]


@pytest.mark.slow
@pytest.mark.parametrize(("suite", "more"), [("paper", {"autoattack_linf": 0}), ("paper_pgd", {})])
def test_the_papers_l1_attack_is_weak_and_says_so(suite, more):
    found = arobust.evaluate(Linear(), GRAY, ZERO, eps={"linf": 0.1, "l2": 0.14, "l1": 0.12}, suite=suite)
    assert found.accuracy == {"clean": 1, "pgd_linf": 0, "pgd_l2": 0, "dense_pgd_l1": 1, "worst_case": 0} | more
    [note] = found.warnings
    assert note.startswith("dense_pgd_l1") and "weak" in note


@pytest.mark.slow
@pytest.mark.parametrize("classes", [2, 3])
def test_few_classes_give_the_same_verdicts_and_name_the_loss(classes):
    model = Linear(others=(0, -10)[: classes - 1])
    kept, broken = (arobust.evaluate(model, GRAY, ZERO, eps={"linf": eps}) for eps in (0.049, 0.051))
    assert (kept.robust[0], broken.robust[0]) == (True, False)
    assert "margin loss" in kept.warnings[0]


def test_five_classes_have_four_targets():
    model, images, labels, _ = random_linear(classes=5)
    target_classes = Evaluator.start(model, images, labels, batch_size=8, seed=0).clean.target_classes
    np.testing.assert_array_equal(target_classes.T, np.argsort(-model(images))[:, 1:])


@pytest.mark.parametrize("suite", in_rotation(["autoattack", "fast"], 1))
@pytest.mark.usefixtures("optimised")
def test_random_linear_models_break_at_their_closed_form_radii(suite):
    model, images, labels, weights = random_linear(classes=12)
    radii = {norm: breaking_radii(model(images), weights, norm) for norm in NORMS}
    eps = {norm: float(np.median(radii[norm])) for norm in NORMS}
    found = arobust.evaluate(model, images, labels, eps=eps, suite=suite)
    for norm in NORMS:
        column = f"{suite}_{norm}"
        assert found.correct[column][radii[norm] > eps[norm]].all()
        assert not found.correct[column][radii[norm] < 0.97 * eps[norm]].any()
        assert_feasible(found.adversarial[column], images, norm, eps[norm])
        np.testing.assert_array_equal(model(found.adversarial[column]).argmax(-1) == labels, found.correct[column])
    assert found.warnings == []


@pytest.mark.parametrize("suite", ["pgd", "paper", "autoattack", "fast"])
def test_at_radius_zero_the_images_come_back_untouched(suite):
    found = arobust.evaluate(Linear(), GRAY, ZERO, eps=dict.fromkeys(NORMS, 0), suite=suite)
    assert set(found.accuracy.values()) == {1}
    assert all(np.array_equal(images, GRAY) for images in found.adversarial.values())
    assert [warning.split(", so")[0] for warning in found.warnings] == [
        f"{column}: the radius is 0" for column in found.adversarial
    ]


@pytest.mark.slow
@pytest.mark.parametrize("suite", ["autoattack", "fast"])
def test_a_softmax_is_undone(suite):
    found = arobust.evaluate(lambda x: jax.nn.softmax(linear(x)), GRAY, ZERO, eps={"linf": 0.051}, suite=suite)
    assert not found.robust[0] and not found.warnings


@pytest.mark.parametrize("norm", BY_NORM)
@pytest.mark.parametrize(
    "suite", ["pgd", "fast", *(pytest.param(name, marks=pytest.mark.slow) for name in ("paper", "autoattack"))]
)
def test_attacks_work_when_wrong_classes_are_ruled_out(suite, norm):
    kept, broken = (
        arobust.evaluate(Linear(others=(0, -10, -np.inf)), GRAY, ZERO, eps={norm: factor * BELOW[norm]}, suite=suite)
        for factor in (0.5, 3)
    )
    assert set(kept.accuracy.values()) == {1}
    assert broken.accuracy == dict.fromkeys(broken.accuracy, 0) | {"clean": 1}
    assert [warning for warning in kept.warnings + broken.warnings if "weak" not in warning] == []


@pytest.mark.parametrize("others", [(0, -10, -11), (0, -np.inf, -np.inf)], ids=["finite", "ruled out"])
@pytest.mark.parametrize("name", ["apgd-ce", "apgd-t", "fab-t", "square"])
def test_each_of_autoattacks_attacks_breaks_the_linear_model_alone(name, others):
    # Square's windows never reach the last column, so the radius must do without the weight that lies there.
    [stage] = [stage for stage in autoattack.stages(Linf(0.072)) if stage.name == name]
    evaluator = Evaluator.start(Linear(others=others), GRAY, ZERO, batch_size=None, seed=0)
    progress = evaluator.attack(Column(name, Linf(0.072), (stage,)))
    assert not progress.unbroken[0] and not np.any(list(progress.diagnostics.values()))


def test_autoattack_overcomes_and_reports_masked_gradients():
    found = arobust.evaluate(Linear(gradient=0), GRAY, ZERO, eps={"linf": 0.072})
    assert not found.robust[0]
    assert any("black-box" in warning and "gradient masking" in warning for warning in found.warnings)
