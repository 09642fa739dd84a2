import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.test_util import check_grads
from scipy import stats

from arobust.adapters import modules
from arobust.models import layers
from arobust.models.layers import init

X = np.random.default_rng(0).standard_normal((6, 3, 3, 5), np.float32)


def test_gelu_is_the_exact_one():
    np.testing.assert_allclose(layers.gelu(X), X * stats.norm.cdf(X), atol=1e-6)
    slope = jax.grad(lambda x: layers.gelu(x).sum())(X)
    np.testing.assert_allclose(slope, stats.norm.cdf(X) + X * stats.norm.pdf(X), atol=1e-6)


def test_relu_is_jaxs_also_at_zero():
    x = np.float32([-1, -0.0, 0, 1e-30, 2])
    np.testing.assert_array_equal(jax.jvp(layers.relu, (x,), (x + 3,)), jax.jvp(jax.nn.relu, (x,), (x + 3,)))


def test_layer_norm_and_its_gradient():
    norm = layers.LayerNorm(5, eps=0.1)
    expected = (X - X.mean(-1, keepdims=True)) / np.sqrt(X.var(-1, keepdims=True) + 0.1)
    np.testing.assert_allclose(norm(X), expected, atol=1e-5)
    check_grads(jax.jit(lambda x: norm(x)), (X,), order=1)


def test_batch_norm_keeps_pytorchs_statistics():
    norm, rows = layers.BatchNorm(5), X.reshape(-1, 5)
    np.testing.assert_allclose(norm(X), (X - rows.mean(0)) / np.sqrt(rows.var(0) + 1e-5), atol=1e-5)
    mean, var = 0.1 * rows.mean(0), 0.9 + 0.1 * rows.var(0, ddof=1)
    frozen = modules.in_mode(norm, training=False)
    np.testing.assert_allclose(frozen(X), (X - mean) / np.sqrt(var + 1e-5), atol=1e-5)
    np.testing.assert_allclose(norm.var[...], var, rtol=1e-6)


def test_drop_path_drops_whole_examples_and_only_in_training():
    drop, ones = layers.DropPath(0.25, rngs=nnx.Rngs(0)), jnp.ones((2000, 2, 3))
    dropped = np.asarray(drop(ones)).reshape(2000, -1)
    assert (dropped == dropped[:, :1]).all()
    np.testing.assert_allclose(np.unique(dropped), [0, 4 / 3])
    assert (dropped == 0).mean() == pytest.approx(0.25, abs=0.03)
    np.testing.assert_array_equal(modules.in_mode(drop, training=False)(ones), ones)


@pytest.mark.parametrize(
    ("scheme", "variance"),
    [
        (init.pytorch_default, 1 / (3 * 288)),
        (init.he_in, 2 / 288),
        (init.he_out, 2 / 576),
        (init.gaussian(0.02), 4e-4),
    ],
)
def test_initial_variances(scheme, variance):
    kernel, _ = scheme(nnx.Rngs(0), (3, 3, 32, 64))
    assert np.mean(np.square(kernel[...])) == pytest.approx(variance, rel=0.05)


def test_initial_weights_are_the_same_under_jit():
    def kernel(key):
        return layers.Dense(3, 4, rngs=nnx.Rngs(key)).kernel[...]

    np.testing.assert_array_equal(jax.jit(kernel)(jax.random.key(1)), kernel(jax.random.key(1)))
    assert (kernel(jax.random.key(1)) != kernel(jax.random.key(2))).all()


@pytest.mark.parametrize(("size", "stride", "padding"), [(3, 2, 1), (3, 2, 0), (2, 2, 0)])
def test_max_pool_is_xlas(size, stride, padding):
    x = np.random.default_rng(0).standard_normal((2, 9, 8, 3), np.float32) - 2
    expected = nnx.max_pool(x, (size, size), (stride, stride), [(padding, padding)] * 2)
    np.testing.assert_array_equal(layers.max_pool(x, size, stride, padding), expected)


def test_average_pools_are_xlas():
    x = np.random.default_rng(0).standard_normal((2, 6, 4, 3), np.float32)
    np.testing.assert_allclose(layers.halve(x), nnx.avg_pool(x, (2, 2), (2, 2)), atol=1e-6)
    expected = nnx.avg_pool(x, (3, 3), padding="SAME", count_include_pad=False)
    np.testing.assert_allclose(layers.local_average(x), expected, atol=1e-6)


def test_batch_norms_gradients_in_training():
    def normalise(x, scale, bias):
        return modules.with_weights(layers.BatchNorm(5), {"scale": scale, "bias": bias})(x)

    check_grads(jax.jit(normalise), (X, X[0, 0, 0], X[1, 0, 0]), order=1)


def test_attentions_gradients_are_those_of_the_librarys():
    queries, keys, values, mix = np.random.default_rng(0).standard_normal((4, 2, 3, 5, 4), np.float32)
    bias = np.where(np.tri(5), X[:5, 0, 0], -np.inf)[None, None]

    def librarys(*parts, bias):
        return jax.nn.dot_product_attention(*(part.swapaxes(1, 2) for part in parts), bias).swapaxes(1, 2)

    def everything(attend):
        result, pull_back = jax.vjp(lambda *parts: attend(*parts[:3], bias=parts[3]), queries, keys, values, bias)
        return result, *pull_back(mix)

    for found, expected in zip(*jax.jit(lambda: (everything(layers.attend), everything(librarys)))(), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)
