"""Work on the weights is done once for a whole attack, and changes no result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from arobust.adapters import modules
from arobust.kernels import hoisting
from arobust.kernels.hoisting import hoisted
from arobust.models import layers
from tests.helpers import relative_error

X = np.random.default_rng(0).standard_normal((4, 6, 6, 8), np.float32)


def operations(function, *arguments):
    return [each.primitive.name for each in jax.make_jaxpr(function)(*arguments).eqns]


def test_only_what_depends_on_the_argument_or_is_a_broadcast_is_left():
    def function(x):
        return x * jnp.exp(X[0, 0, 0]) + jnp.sin(jnp.broadcast_to(jnp.cos(X[0]), x.shape))

    rest = hoisted(function, X)
    assert operations(rest, X) == ["mul", "broadcast_in_dim", "sin", "add"]
    for x in (2 * X, X[:3]):
        np.testing.assert_allclose(rest(x), function(x), rtol=1e-6)


def test_a_result_that_ignores_the_argument_is_still_returned():
    np.testing.assert_allclose(hoisted(lambda x: jnp.exp(X), X)(0 * X), np.exp(X), rtol=1e-6)


def test_a_side_effect_happens_at_every_call():
    calls = []
    rest = hoisted(lambda x: jax.debug.callback(calls.append, jnp.exp(X).max()) or x, X)
    rest(X), rest(X), jax.effects_barrier()
    assert len(calls) == 2


def test_layers_are_told_only_while_they_are_traced_for_it():
    with pytest.raises(ZeroDivisionError):
        hoisted(lambda x: x + 1 / (not hoisting.is_on()), X)
    assert not hoisting.is_on()


def with_noise(model):
    rng = np.random.default_rng(0)
    weights = {
        path: rng.uniform(0.5, 1.5, w.shape).astype(np.float32) * (w if "kernel" in path else 1)
        for path, w in modules.get_weights(model).items()
    }
    return modules.with_weights(model, jax.device_put(weights))


@pytest.mark.parametrize(
    "options", [{"size": 3, "bias": True}, {"size": 1, "stride": 2}, {"size": 3, "groups": 8}], ids=str
)
def test_batch_norm_is_folded_into_the_convolution_before_it(options):
    layer = modules.as_classifier(with_noise(layers.ConvNorm(8, 8, **options, rngs=nnx.Rngs(0))))

    def answer(function):
        result, pull_back = jax.vjp(function, X)
        return result, pull_back(result)

    assert operations(hoisted(layer, X), X) == ["jit", "add"]
    assert relative_error(answer(hoisted(layer, X)), answer(layer)) < 1e-5


def test_batch_statistics_are_not_folded():
    model = with_noise(layers.ConvNorm(8, 8, 3, rngs=nnx.Rngs(0)))
    result = hoisted(lambda x: nnx.clone(model)(x), X)(X)
    np.testing.assert_allclose(result.mean((0, 1, 2)), model.norm.bias[...], atol=1e-5)
