import itertools
import json
import math

import numpy as np
import pytest

import arobust
from arobust import data
from arobust.adapters import modules
from arobust.analysis import stored_analysis, theorem
from arobust.cli import main
from arobust.config import config_files, parsing


def q_matrix(block):
    return np.block([[np.zeros((len(block),) * 2), block], [block.T, np.zeros((block.shape[1],) * 2)]])


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("iterations", [1, 200])
def test_the_bound_holds_however_early_the_search_stops(seed, iterations, monkeypatch):
    monkeypatch.setattr(theorem, "_MOST_ITERATIONS", iterations)
    rng = np.random.default_rng(seed)
    block = rng.normal(size=(12, 7)) * (rng.random(7) < 0.8) * (rng.random((12, 1)) < 0.8)
    c = theorem.dual_point(block)
    assert c.min() >= 0 and np.linalg.eigvalsh(q_matrix(block) - np.diag(c))[-1] < 1e-9
    exact = max(2 * np.abs(block @ signs).sum() for signs in itertools.product((-1, 1), repeat=7))
    # Grothendieck's inequality says how loose the relaxation can be.
    assert exact <= c.sum() + 1e-9 <= (1.783 if iterations > 1 else math.inf) * exact


def test_one_active_unit_is_certified_up_to_its_exact_radius():
    """The logits are (2, -1) times relu(a . x - 1), which reaches 0 at the radius (a . x - 1) / |a|_1."""
    blocks = theorem.TwoBlocks(np.array([[3.0, -1, 2]]), np.array([-1.0]), np.array([[2.0], [-1]]))
    slopes = theorem.margin_slopes(blocks)
    radii = theorem.certified_radii(blocks, slopes, np.full((2, 1, 1, 3), 0.5), np.array([0, 1]))
    assert (slopes[0, 1], *radii) == pytest.approx((18, 1 / 6, 0), rel=1e-4)


def test_the_folded_blocks_are_the_network():
    model = arobust.create_model("two_block", num_classes=3, image_size=4, mean=(0.1, 0.5, 0.7), std=(0.2, 0.3, 0.5))
    w, images = (
        {k: np.array(v) for k, v in modules.get_weights(model).items()},
        np.random.default_rng(0).random((5, 4, 4, 3)),
    )
    blocks = theorem.fold(w["network.attention.kernel"].T, w["network.head.kernel"].T, w["mean"], w["std"])
    np.testing.assert_allclose(blocks.hidden(images) @ blocks.mlp.T, model(images), atol=1e-5)


def test_the_complexity_term_of_a_worked_example():
    """Here s1 = 2, b1 = 16, s2 = b2 = 5 and the width is 8, so the bracket is (4 + 1)^1.5."""
    mlp = np.zeros((2, 8))
    mlp[0, :2] = 3, 4
    found = theorem.complexity(
        theorem.TwoBlocks(2 * np.eye(8), np.zeros(8), mlp), examples=100, data_norm=7, eps=0.1, margin=2
    )
    assert found == pytest.approx((0.004 + 0.6 * math.log(100) * math.log(16) * 10 * 5**1.5 * 7 + 1.6) / 2)


@pytest.mark.parametrize(
    "examples", [pytest.param(48, marks=pytest.mark.slow), pytest.param(500, marks=pytest.mark.exhaustive)]
)
@pytest.mark.usefixtures("optimised")
def test_autoattack_breaks_no_certified_image(examples, tmp_path, one_device, capsys):
    flags = f"--config.eval.examples={examples}", "--config.train.monitor_every_epochs=0", f"--workdir={tmp_path}"
    assert main(["--config=digits_two_block", *flags]) == 0
    found, results = (json.loads((tmp_path / name).read_text()) for name in ("analysis.json", "results.json"))
    radii = np.array(found["theorem1"]["certified_radii"])
    robust = np.load(tmp_path / "evaluations" / results["evaluation"] / "verdicts.npz")["autoattack_linf"]
    assert 0.3 < found["theorem1"]["certified_accuracy"] <= robust.mean() < results["accuracy"]["clean"]
    assert robust[radii > 0.05].all()

    test, model = data.load_split("digits", "", "test").first(examples), arobust.load_model(tmp_path)
    wider = arobust.evaluate(model, test.images / 255, test.labels, eps={"linf": 0.1}, suite="autoattack").robust
    assert wider[radii > 0.1].all() and (radii > 0.1).any()
    assert main(["analyze", f"--workdir={tmp_path}", "--config.eval.eps.linf=0.1"]) == 0
    assert f"{(radii > 0.1).mean():.1%} of {examples} test images are certified" in capsys.readouterr().out


def test_the_complexity_term_counts_the_images_that_were_trained_on(tmp_path, monkeypatch):
    monkeypatch.setattr(theorem, "complexity", lambda blocks, *, examples, data_norm, eps: (examples, data_norm**2))
    np.savez(tmp_path / "white.npz", image=np.full((5, 8, 8, 3), 255, np.uint8), label=np.zeros(5, int))
    changes = {"data.validation_examples": 1000, "data.extra": tmp_path / "white.npz", "data.extra_fraction": 0.5}
    settings = parsing.override(config_files.load_settings("digits_two_block"), changes | {"eval.examples": 2})
    model = arobust.create_model("two_block", num_classes=10, image_size=8)
    kept = data.load_split("digits", "", "train").hold_out(1000)[0].images / 255
    found = stored_analysis.certify(settings, model, list("0123456789")).complexity
    assert found == pytest.approx((297 + 5, np.square(kept).sum() + 5 * 192))
