"""A slice of `benchmarks/autoattack_strength.py`: real robust models, and the verdicts of the authors' AutoAttack."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import arobust
from benchmarks import robust_models
from benchmarks.autoattack_strength import first_images

pytestmark = pytest.mark.usefixtures("one_device")
IMAGES = 48


@pytest.mark.slow
@pytest.mark.parametrize("name", robust_models.NETWORKS)
def test_the_ports_give_the_published_logits(name, shared_data, real_data):
    logits = robust_models.load(shared_data / "models", name)(first_images(str(real_data), 100)[0])
    np.testing.assert_allclose(logits, load_file(shared_data / "models/logits_first100.safetensors")[name], atol=1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("suite", ["autoattack", "fast"])
@pytest.mark.usefixtures("optimised")
def test_the_survivors_are_the_references(suite, shared_data, real_data):
    cases = [case for case in robust_models.reference_cases(shared_data / "models") if case["model"] == "cnn_a_pgd_2px"]
    model, eps = (
        robust_models.load(shared_data / "models", "cnn_a_pgd_2px"),
        {case["norm"]: case["eps"] for case in cases},
    )
    found = arobust.evaluate(model, *first_images(str(real_data), IMAGES), eps=eps, suite=suite, batch_size=16)
    assert len(cases) == 3 and found.warnings == []
    for case in cases:
        survivors = set(np.flatnonzero(found.correct[f"{suite}_{case['norm']}"]))
        assert len(survivors ^ {index for index in case["robust_indices"] if index < IMAGES}) <= 1
