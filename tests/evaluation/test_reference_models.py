"""A slice of `benchmarks/autoattack_strength.py`: real robust models, and the verdicts of the authors' AutoAttack."""

import itertools

import numpy as np
import pytest
from safetensors.numpy import load_file

import arobust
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
