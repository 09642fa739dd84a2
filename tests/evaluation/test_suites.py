import pytest

import arobust
from tests.helpers import GRAY, ZERO, linear


@pytest.mark.parametrize(("eps", "accuracy"), [((0.049, 0.089, 0.115), 1), ((0.1, 0.14, 0.14), 0)])
def test_pgd_on_a_linear_model(eps, accuracy):
    found = arobust.evaluate(linear, GRAY, ZERO, eps=dict(zip(("linf", "l2", "l1"), eps, strict=True)), suite="pgd")
    assert [found.accuracy[f"pgd_{norm}"] for norm in ("linf", "l2", "l1")] == [accuracy] * 3
