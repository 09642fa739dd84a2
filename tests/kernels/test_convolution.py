import jax
import jax.numpy as jnp
import numpy as np
import pytest

from arobust.kernels.convolution import convolve
from arobust.kernels.geometry import Geometry, native
from tests.helpers import relative_error

# height, width, inputs, outputs, size, stride, padding, dilation, groups
# The quick cases take each way of computing a convolution at least once.
QUICK_CASES = [
    (9, 6, 3, 4, 3, 2, 1, 1, 1),
    (9, 9, 3, 4, 4, 4, 0, 1, 1),  # patches, with a remainder
    (4, 4, 4, 4, 3, 2, 3, 3, 1),
    (7, 7, 4, 6, 1, 2, 0, 1, 1),
    (2, 2, 4, 6, 3, 1, 1, 1, 1),
    (1, 1, 4, 6, 3, 1, 1, 1, 1),
    (7, 6, 4, 4, 3, 2, 1, 1, 4),
    (6, 6, 4, 6, 3, 1, 1, 1, 2),
    (6, 6, 128, 128, 3, 2, 1, 1, 32),
    (9, 8, 64, 4, 3, 2, 1, 1, 1),  # wide enough for a convolution for each grid
    (2, 3, 128, 128, 3, 1, 1, 1, 1),  # Winograd's
]
SLOW_CASES = [
    (8, 8, 3, 4, 3, 1, 1, 1, 1),
    (16, 16, 3, 4, 7, 4, 3, 1, 1),
    (16, 13, 3, 4, 3, 4, 1, 1, 1),  # skips pixels
    (8, 8, 3, 4, 2, 2, 2, 1, 1),  # some outputs see only padding
    (8, 8, 3, 4, 5, 2, 3, 1, 1),
    (16, 16, 3, 4, 7, 4, 8, 3, 1),
    (2, 2, 4, 6, 3, 2, 1, 1, 1),
    (6, 5, 4, 4, 3, 1, 1, 1, 4),
    (1, 1, 4, 4, 3, 1, 1, 1, 4),
    (7, 8, 8, 24, 3, 2, 1, 1, 4),
    (2, 2, 24, 8, 3, 1, 1, 1, 4),
    (6, 6, 4, 8, 3, 1, 1, 1, 4),  # two filters for each channel
    (12, 11, 64, 4, 7, 4, 2, 1, 1),
    (10, 9, 64, 4, 3, 3, 0, 2, 1),
    (8, 4, 128, 144, 3, 1, 1, 1, 1),  # Winograd's
    (7, 5, 144, 128, 3, 1, 1, 1, 1),
]


@pytest.mark.parametrize(
    "case", [*QUICK_CASES, *(pytest.param(case, marks=pytest.mark.slow) for case in SLOW_CASES)], ids=str
)
@pytest.mark.usefixtures("optimised")
def test_values_and_gradients_are_those_of_xla(case):
    height, width, inputs, outputs, size, stride, padding, dilation, groups = case
    geometry, rng = Geometry(((padding, padding),) * 2, stride, dilation, groups), np.random.default_rng(0)
    x = rng.standard_normal((2, height, width, inputs), np.float32)
    kernel = rng.standard_normal((size, size, inputs // groups, outputs), np.float32)

    def everything(function, x, kernel):
        y, pull_back = jax.vjp(lambda x, kernel: function(x, kernel, geometry), x, kernel)
        return y, *pull_back(jnp.sin(jnp.arange(y.size, dtype=y.dtype)).reshape(y.shape))

    found, expected = jax.jit(lambda *arrays: [everything(f, *arrays) for f in (convolve, native)])(x, kernel)
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.shape == theirs.shape
        assert relative_error(ours, theirs) < 1e-5


@pytest.mark.parametrize(("platform", "convolutions"), [("cpu", 0), ("cuda", 3), ("tpu", 3)])
def test_only_the_cpu_gets_rewritten_convolutions(platform, convolutions):
    geometry = Geometry(((1, 1), (1, 1)), groups=8)
    gradients = jax.jit(jax.value_and_grad(lambda x, kernel: convolve(x, kernel, geometry).sum(), (0, 1)))
    traced = gradients.trace(np.ones((2, 8, 8, 8), np.float32), np.ones((3, 3, 1, 8), np.float32))
    assert traced.lower(lowering_platforms=(platform,)).as_text().count("stablehlo.convolution") == convolutions
