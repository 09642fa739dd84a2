"""The forms that only a GPU is given, run on the CPU. `test_compile_for_gpu.py` checks what they compile to."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from arobust.kernels import gpu
from arobust.kernels.convolution import convolve
from arobust.kernels.geometry import Geometry, native
from arobust.kernels.substitution import with_fast_convolutions
from arobust.models import layers
from tests.helpers import relative_error

X = np.random.default_rng(0).standard_normal((3, 5, 5, 16), np.float32)


@pytest.fixture
def as_on_gpu(monkeypatch):
    monkeypatch.setattr(lax, "platform_dependent", lambda *x, default, cuda=None, cpu=None: (cuda or default)(*x))
    jax.clear_caches()
    yield
    jax.clear_caches()


def answer(function, *arguments):
    result, pull_back = jax.vjp(function, *arguments)
    return result, pull_back(jax.tree.map(jnp.cos, result))


def test_a_fenced_norm_is_accurate_when_the_mean_is_large(as_on_gpu):
    def textbook(x):
        return x, jnp.tanh((x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5))

    def ours(x):
        return layers.LayerNorm(16).fork(x, jnp.tanh)

    assert str(jax.make_jaxpr(ours)(X)).count("optimization_barrier")
    assert relative_error(answer(ours, X), answer(textbook, X)) < 1e-5
    np.testing.assert_allclose(ours(X + 1000)[1], textbook(X)[1], atol=1e-3)


@pytest.mark.parametrize("stride", [1, 2])
def test_a_pointwise_convolution_for_cudnn_is_the_native_one(as_on_gpu, stride):
    geometry, kernel = Geometry(((0, 0), (0, 0)), stride), X[:1, :1].swapaxes(2, 3)

    def ours(x, kernel):
        return convolve(x, kernel, geometry, by_cudnn=True)

    assert "conv_general_dilated" in str(jax.make_jaxpr(ours)(X, kernel))
    assert relative_error(answer(ours, X, kernel), answer(lambda *both: native(*both, geometry), X, kernel)) < 1e-5


def test_a_penalty_on_its_input_gradient_reaches_its_kernel(as_on_gpu):
    geometry = Geometry(((0, 0), (0, 0)))

    def second_gradient(apply):
        def penalty(kernel):
            return jnp.square(jax.grad(lambda x: jnp.sin(apply(x, kernel, geometry)).sum())(X)).sum()

        return jax.grad(penalty)(X[:1, :1].swapaxes(2, 3))

    assert relative_error(second_gradient(partial(convolve, by_cudnn=True)), second_gradient(native)) < 1e-5


def test_arranging_gradients_changes_none_and_gives_their_norm():
    rng, shapes = np.random.default_rng(0), [(), (7,), (7,), (7,), (3, 4), (130, 130), (20_000,), (3, 3, 50, 50)]
    gradients = {str(index): np.asarray(rng.standard_normal(shape, np.float32)) for index, shape in enumerate(shapes)}
    arranged, norm = jax.device_get(jax.jit(gpu.arrange_for_update)(gradients))
    np.testing.assert_equal(arranged, gradients)
    assert norm == pytest.approx(
        np.linalg.norm(np.concatenate([each.ravel() for each in gradients.values()])), rel=1e-5
    )


@pytest.mark.parametrize(("platform", "as_written"), [("cpu", False), ("cuda", True), ("tpu", True)])
def test_a_users_convolution_follows_the_platform_that_it_is_compiled_for(platform, as_written):
    def blur(x):
        axes = ("NHWC", "HWIO", "NHWC")
        return lax.conv_general_dilated(x, jnp.ones((3, 3, 1, 16)), (1, 1), "SAME", None, None, axes, 16, 1, "highest")

    traced = jax.jit(jax.grad(lambda x: jnp.square(with_fast_convolutions(blur, x)).sum())).trace(X)
    assert traced.lower(lowering_platforms=(platform,)).as_text().count("precision HIGHEST") == 4 * as_written
