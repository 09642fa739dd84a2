"""A model that has changed since the last call must never meet its old compiled program."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.tree_util import Partial

import arobust
from arobust.adapters import modules
from arobust.adapters.tracing import as_traced_now
from tests.helpers import GRAY, ZERO, Linear, TinyNet, linear

pytestmark = pytest.mark.usefixtures("one_device")

HERE = sys.modules[__name__]
SIGN = 1.0


class Options:
    sign = 1.0


class ReadsGlobal(nnx.Module):
    def __call__(self, images):
        return SIGN * linear(images)


class ReadsOthers(nnx.Module):
    sign = 1.0

    def __init__(self):
        self.options = Options()

    def activation(self, logits):
        return logits

    def __call__(self, images):
        return self.sign * self.options.sign * self.activation(linear(images))


def reads_global(scale, images):
    return SIGN * scale * linear(images)


@jax.custom_vjp
def backward_reads_global(images):
    return images


backward_reads_global.defvjp(lambda images: (images, None), lambda _, gradient: (SIGN * gradient,))


@jax.jit
def logits_and_gradient(classifier):
    return classifier(GRAY)[0, 0], jax.grad(lambda images: classifier(images)[0, 0])(GRAY)[0, 1, 2, 0]


def traced(model):
    return as_traced_now(modules.as_classifier(model), GRAY.shape)


@pytest.mark.parametrize(
    ("model", "change"),
    [
        (ReadsGlobal(), lambda model: (HERE, "SIGN", -1.0)),
        (Partial(reads_global, 1.0), lambda model: (HERE, "SIGN", -1.0)),
        (ReadsOthers(), lambda model: (ReadsOthers, "sign", -1.0)),
        (ReadsOthers(), lambda model: (model.options, "sign", -1.0)),
        (ReadsOthers(), lambda model: (ReadsOthers, "activation", lambda self, logits: -logits)),
    ],
    ids=["global", "partial", "class attribute", "mutated attribute", "patched method"],
)
def test_a_change_outside_the_weights_is_seen(model, change, monkeypatch):
    assert logits_and_gradient(traced(model)) == pytest.approx((0.35, -3))
    monkeypatch.setattr(*change(model))
    assert logits_and_gradient(traced(model)) == pytest.approx((-0.35, 3))


def test_a_change_in_the_backward_pass_alone_is_seen(monkeypatch):
    model = Partial(lambda images: linear(backward_reads_global(images)))
    assert logits_and_gradient(traced(model)) == pytest.approx((0.35, -3))
    monkeypatch.setattr(HERE, "SIGN", -1.0)
    assert logits_and_gradient(traced(model)) == pytest.approx((0.35, 3))


@pytest.mark.slow
def test_the_gradient_is_not_traced_again_for_the_flagship(monkeypatch):
    model = arobust.create_model("pvtv2_b1_cifar", num_classes=10, image_size=32)

    def structure():
        return jax.tree.structure(as_traced_now(modules.as_classifier(model), (2, 32, 32, 3)))

    first = structure()
    monkeypatch.delattr(jax, "vjp")
    assert structure() == first


@pytest.mark.parametrize("nest", [lambda f: f, lambda f: jax.jit(lambda x: f(x))], ids=["plain", "in a new jit"])
def test_one_changed_entry_of_a_closed_over_array_is_seen(nest):
    factors = np.ones(5000, np.float32)  # too long for NumPy or JAX to print in full
    model = Partial(lambda images: nest(lambda x: jnp.prod(factors) * linear(x))(images))
    assert logits_and_gradient(traced(model))[0] == pytest.approx(0.35)
    factors[2500] = -1
    assert logits_and_gradient(traced(model))[0] == pytest.approx(-0.35)


def test_a_new_program_comes_from_the_model_in_hand_and_not_from_its_former_copy():
    def scaled_by(scale):
        return lambda images: scale[0] * linear(images)

    apply, scale = jax.jit(lambda classifier, images: classifier(images)), [1.0]
    apply(traced(scaled_by(scale)), GRAY)
    scale[0] = -1.0
    assert apply(traced(scaled_by([1.0])), GRAY.repeat(2, 0))[0, 0] == pytest.approx(0.35)


@pytest.mark.parametrize(
    "build",
    [
        lambda seed: TinyNet(seed=seed),
        lambda seed: lambda images: jax.nn.relu(linear(backward_reads_global(images))),
        lambda seed: Partial(lambda scale, images: scale * linear(images), jnp.float32(seed)),
    ],
    ids=["module", "function", "partial"],
)
def test_the_same_computation_is_the_same_to_jit_whatever_its_weights(build):
    assert jax.tree.structure(traced(build(0))) == jax.tree.structure(traced(build(1)))


def test_a_model_without_a_gradient_still_predicts():
    def model(images):
        return jax.pure_callback(lambda _: np.ones((1, 2), np.float32), jax.ShapeDtypeStruct((1, 2), "float32"), images)

    assert traced(model)(GRAY).tolist() == [[1, 1]]
    assert jax.tree.structure(traced(model)) != jax.tree.structure(traced(model))


def evaluate(model, eps=0.01):
    return arobust.evaluate(model, GRAY, ZERO, eps={"linf": eps}, suite="pgd").accuracy


def pgd(model):
    attacked = arobust.attacks.pgd(
        model, GRAY, ZERO, norm="linf", eps=0.1, steps=9, step_size=0.1, key=jax.random.key(0)
    )
    return float(attacked[0, 1, 2, 0])


@pytest.mark.slow
def test_evaluate_and_pgd_follow_a_changed_global(monkeypatch):
    model = ReadsGlobal()
    assert (evaluate(model, 0)["clean"], pgd(model)) == pytest.approx((1, 0.6))
    monkeypatch.setattr(HERE, "SIGN", -1.0)
    assert (evaluate(model, 0)["clean"], pgd(model)) == pytest.approx((0, 0.4))


@pytest.mark.slow
def test_evaluate_and_pgd_do_not_compile_again_for_new_weights(caplog):
    assert (evaluate(Linear())["worst_case"], pgd(Linear())) == pytest.approx((1, 0.6))
    evaluate(Linear(bias=3.54))  # Reading out a success is a program too.
    nearer = Linear(bias=3.55)
    with jax.log_compiles():
        assert (evaluate(nearer)["worst_case"], pgd(nearer)) == pytest.approx((0, 0.6))
        jax.jit(lambda: 0)()
    assert len([message for message in caplog.messages if message.startswith("Compiling")]) == 1  # the line above
