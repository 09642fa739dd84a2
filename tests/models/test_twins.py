import numpy as np
import pytest

from arobust.models import zoo
from arobust.models.layers import plain_form

twins = pytest.importorskip("benchmarks.twins", reason="needs the `torch` extra")


@pytest.mark.parametrize("name", twins.TWINS)
def test_logits_and_input_gradients_are_the_twins(name):
    size = zoo.find(name).image_size
    images = np.random.default_rng(0).random((2, size, size, 3), np.float32)
    ours, twin = twins.random_pair(name)
    assert max(twins.relative_errors(ours, twin, images)) < 1e-4
    assert max(twins.relative_errors(plain_form(ours), twin, images)) < 1e-4
