"""A user's own convolutions, run as the zoo's."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from arobust.kernels import substitution
from arobust.kernels.substitution import with_fast_convolutions
from tests.helpers import relative_error

pytestmark = pytest.mark.on_cpu

NHWC = ("NHWC", "HWIO", "NHWC")
CASES = {
    "same": ((3, 3, 4, 6), {}, True),
    "strided": ((3, 3, 4, 6), {"window_strides": (2, 2)}, True),
    "oblong and valid": ((2, 3, 4, 6), {"padding": "VALID"}, True),
    "dilated groups": ((3, 3, 2, 6), {"rhs_dilation": (2, 2), "feature_group_count": 2}, True),
    "depthwise": ((3, 3, 1, 4), {"feature_group_count": 4}, True),
    "cropping": ((1, 1, 4, 6), {"padding": ((-1, 0), (0, 2))}, True),
    "channels first": ((5, 7, 3, 2), {"dimension_numbers": ("NCHW", "OIHW", "CWNH")}, True),
    "unequal strides": ((3, 3, 4, 6), {"window_strides": (1, 2)}, False),
    "transposed": ((3, 3, 4, 6), {"lhs_dilation": (2, 2), "padding": ((1, 1), (1, 1))}, False),
}


@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients_stay_the_same(case, monkeypatch):
    shape, options, is_replaced = CASES[case]
    rng, calls, convolve = np.random.default_rng(0), [], substitution.convolve
    monkeypatch.setattr(substitution, "convolve", lambda *arguments: calls.append(1) or convolve(*arguments))
    images, kernel = (rng.normal(size=size).astype(np.float32) for size in ((2, 7, 6, 4), shape))
    options = {"window_strides": (1, 1), "padding": "SAME", "dimension_numbers": NHWC} | options

    def network(kernel, images):
        return jax.nn.relu(jax.jit(partial(lax.conv_general_dilated, **options))(jnp.tanh(images), kernel))

    def answer(function):
        output, pull_back = jax.vjp(function, kernel, images)
        return output, pull_back(output)

    found = jax.jit(lambda: answer(lambda kernel, images: with_fast_convolutions(partial(network, kernel), images)))()
    assert relative_error(found, jax.jit(lambda: answer(network))()) < 1e-5 and bool(calls) == is_replaced


def test_a_models_own_derivative_rule_is_kept():
    blur = jax.custom_vjp(
        lambda x: lax.conv_general_dilated(x, jnp.ones((3, 3, 1, 1)), (1, 1), "SAME", None, None, NHWC)
    )
    blur.defvjp(lambda x: (blur(x), None), lambda _, gradient: (gradient,))
    gradient = jax.grad(lambda x: with_fast_convolutions(blur, x).sum())(jnp.ones((1, 4, 4, 1)))
    np.testing.assert_array_equal(gradient, 1)


def test_it_works_with_64_bit_types_enabled():
    def blur(x):
        return lax.conv_general_dilated(x, jnp.ones((3, 3, 1, 2), "f"), (2, 2), "SAME", None, None, NHWC, 2)

    with jax.enable_x64():
        fast, plain = (
            jax.grad(lambda x, apply=apply: apply(x).sum())(jnp.ones((1, 6, 6, 2), "f"))
            for apply in (partial(with_fast_convolutions, blur), blur)
        )
    np.testing.assert_array_equal(fast, plain)
