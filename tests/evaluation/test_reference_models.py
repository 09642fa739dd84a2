"""A slice of `benchmarks/autoattack_strength.py`: real robust models, and the verdicts of the authors' AutoAttack."""

import itertools
import json

import numpy as np
import pytest
from safetensors.numpy import load_file

import arobust
from arobust.attacks.threats import BALLS, THREATS
from benchmarks import robust_models
from benchmarks.autoattack_strength import first_images
from tests.rotation import in_rotation

pytestmark = pytest.mark.usefixtures("one_device")
IMAGES = 48


@pytest.mark.slow
@pytest.mark.parametrize("name", robust_models.NETWORKS)
def test_the_ports_give_the_published_logits(name, shared_data, real_data):
    logits = robust_models.load(shared_data / "models", name)(first_images(str(real_data), 100)[0])
    np.testing.assert_allclose(logits, load_file(shared_data / "models/logits_first100.safetensors")[name], atol=1e-4)


@pytest.mark.parametrize(
    ("suite", "norm"),
    in_rotation(itertools.product(("autoattack", "fast"), ("linf", "l2", "l1")), 1, always=[("fast", "linf")]),
)
@pytest.mark.usefixtures("optimised")
def test_the_survivors_are_the_references(suite, norm, shared_data, real_data):
    name, models = "cnn_a_pgd_2px", shared_data / "models"
    [case] = [case for case in robust_models.reference_cases(models) if (case["model"], case["norm"]) == (name, norm)]
    task = robust_models.load(models, name), *first_images(str(real_data), IMAGES)
    found = arobust.evaluate(*task, eps={norm: case["eps"]}, suite=suite, batch_size=16)
    assert len(set(np.flatnonzero(found.robust)) ^ {index for index in case["robust_indices"] if index < IMAGES}) <= 1
    assert found.warnings == []


@pytest.fixture
def references(shared_data, real_data, optimised):
    """The network, the first test images and what others' code found on them."""
    model = robust_models.load(shared_data / "models", "cnn_a_pgd_2px")
    return model, *first_images(str(real_data), 100), json.loads((shared_data / "models/distances.json").read_text())


@pytest.mark.slow
def test_the_grid_leaves_exactly_the_references_images(references):
    model, images, labels, known = references
    found = arobust.evaluate(model, images[:50], labels[:50], eps={"rotation": 30}, suite="fast")
    assert np.flatnonzero(found.robust).tolist() == known["rotation_shift"]["robust_indices"] == [16, 39]


@pytest.mark.parametrize("threat", in_rotation(["stadv", "recolor"], 1))
def test_no_image_survives_that_the_authors_code_breaks(threat, references):
    model, images, labels, known = references
    found = arobust.evaluate(model, images, labels, eps={threat: THREATS[threat].default_eps}, suite="fast")
    assert set(np.flatnonzero(found.robust)) <= set(known["perceptual"][f"{threat}_no_smoothness_20"]["robust_indices"])
    assert found.warnings == []


@pytest.mark.parametrize("norm", in_rotation(BALLS, 1))
def test_distances_are_as_small_as_the_references(norm, references):
    model, images, labels, known = references
    found = arobust.evaluate(model, images, labels, eps={norm: THREATS[norm].default_eps}, suite="distance")
    ours, theirs = found.distances[norm], np.array(known["norms"][norm]["minimum"])
    assert (ours[ours > 0] / theirs[theirs > 0]).mean() < (1.05 if norm == "l0" else 1) and found.warnings == []
