"""Checks that `model.rematerialize` and `model.fused_attention` take effect, or that one can tell they do not."""

import jax
import jax.extend
import numpy as np
import pytest
from flax import nnx

import arobust
from arobust.adapters import modules
from arobust.models import cpvt, layers, vit, zoo
from tests.helpers import relative_error
from tests.models.expected import FUSING_FAMILIES, cases, smallest_size

IMAGES = np.random.default_rng(0).random((4, 8, 8, 3), np.float32)


def without_weights(name, dtype="float32"):
    size = smallest_size(name)
    return nnx.eval_shape(lambda: arobust.create_model(name, num_classes=10, image_size=size, dtype=dtype)), size


def tiny_cpvt():
    return cpvt.CPVT(vit.Size(4, 8, 2, 2, 8, dropout=0.2), num_classes=5, image_size=8, rngs=nnx.Rngs(0))


def count_remats(jaxpr):
    here = sum(equation.primitive.name in ("checkpoint", "remat2") for equation in jaxpr.eqns)
    return here + sum(map(count_remats, jax.extend.core.subjaxprs(jaxpr)))


def remats_in_gradient(model, size):
    """Traces the gradient in training mode, where blocks also change their statistics and random state."""
    graph, state = nnx.split(modules.in_mode(model, training=True))
    gradient = jax.grad(lambda images, state: nnx.merge(graph, state, copy=True)(images).sum())
    return count_remats(jax.make_jaxpr(gradient)(jax.ShapeDtypeStruct((2, size, size, 3), np.float32), state).jaxpr)


@pytest.mark.parametrize("name", cases(quick=("small_cnn", "laptop_cnn", "two_block", "cpvt_cifar")))
def test_every_block_that_is_counted_is_computed_again(name):
    model, size = without_weights(name)
    blocks = layers.rematerialize_blocks(model)
    assert (blocks == 0) == (name == "two_block")
    # MobileViT's nine transformer blocks lie inside other blocks, so they appear twice.
    nested = 9 if zoo.find(name).family == "mobilevit" else 0
    assert remats_in_gradient(model, size) == blocks + nested


@pytest.mark.slow
def test_rematerialisation_changes_neither_results_nor_layer_names():
    def gradients(model):
        return nnx.jit(nnx.grad(lambda model: (model(IMAGES) ** 2).sum()))(model)

    def class_names(model):
        return {path: type(module).__name__ for path, module in nnx.iter_modules(model)}

    plain, frugal = tiny_cpvt(), tiny_cpvt()
    assert layers.rematerialize_blocks(frugal) == 2
    assert relative_error(gradients(frugal), gradients(plain)) < 1e-6
    assert class_names(frugal) == class_names(plain)


def test_rematerialisation_applies_once_and_to_one_network_only():
    plain, frugal = tiny_cpvt(), tiny_cpvt()
    assert [layers.rematerialize_blocks(frugal) for _ in range(2)] == [2, 2]
    assert (remats_in_gradient(plain, 8), remats_in_gradient(frugal, 8)) == (0, 2)


def test_plain_functions_are_not_counted_as_blocks():
    assert layers.rematerialize_blocks(layers.Level(jax.nn.relu, [jax.nn.relu])) == 0


@pytest.mark.parametrize("name", cases(quick=("small_cnn", "small_vit", "cct7_cifar", "levit128s_cifar")))
def test_which_networks_use_fused_attention(name):
    model, size = without_weights(name, "bfloat16")
    assert zoo.uses_fused_attention(model, size) == (zoo.find(name).family in FUSING_FAMILIES)


def test_fused_attention_needs_bfloat16_and_a_network_of_the_zoo():
    assert not zoo.uses_fused_attention(*without_weights("small_vit"))
    assert not zoo.uses_fused_attention(tiny_cpvt(), 8)


def test_asking_about_fused_attention_changes_nothing_and_can_be_repeated():
    model = arobust.create_model("small_vit", num_classes=10, image_size=8, dtype="bfloat16")
    layers.rematerialize_blocks(model)
    model.train()
    before = nnx.graphdef(model)
    assert zoo.uses_fused_attention(model, 8) and zoo.uses_fused_attention(model, 8)
    assert nnx.graphdef(model) == before
