"""What GPUs and TPUs are given, as far as that can be told without one."""

import jax
import numpy as np
import pytest
from flax import nnx

import arobust
from arobust.config import recipes
from arobust.models import layers
from arobust.runtime import devices, modules
from arobust.training.step import compile_step, initial_state
from arobust.weights import networks
from tests.helpers import relative_error, tiny_config
from tests.training.helpers import IMAGES, LABELS, make_plan, take_steps


def build(name, **options):
    return networks.build(recipes.to_settings(tiny_config(model__name=name, **options)), 10)


class EveryConvolution(nnx.Module):
    """One of each kind that the CPU rewrites: strided, in a few groups, depthwise, and larger than its map."""

    def __init__(self):
        rngs = nnx.Rngs(0)
        kinds = ((3, 2, 1), (8, 1, 2), (8, 2, 8), (8, 1, 1))
        self.blocks = layers.Chain(layers.ConvNorm(n, 8, 3, stride=s, groups=g, rngs=rngs) for n, s, g in kinds)
        self.dropout = layers.Dropout(0.1, rngs=rngs)
        self.head = layers.Dense(8, 10, rngs=rngs)

    def __call__(self, images):
        return self.head(self.dropout(layers.global_average(self.blocks(images))))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_a_training_step_has_native_convolutions_and_no_host_callbacks(platform):
    model, plan, mesh = EveryConvolution(), make_plan("trades"), devices.data_mesh(jax.devices()[:1])
    traced = compile_step(model, plan, mesh).trace(initial_state(model, plan, mesh), IMAGES[0], LABELS[0])
    program = traced.lower(lowering_platforms=(platform,)).as_text()
    assert all(f"feature_group_count = {groups} " in program for groups in (1, 2, 8))
    assert "lhs_dilate = [2, 2]" in program  # the native input gradient of a stride
    assert not any(word in program for word in ("callback", "infeed", "outfeed", "optimization_barrier"))


@pytest.mark.slow
def test_rematerialisation_changes_no_result():
    plain, frugal = EveryConvolution(), EveryConvolution()
    assert layers.rematerialize_blocks(frugal) == 4
    (expected, _), (found, _) = (take_steps(model, make_plan()) for model in (plain, frugal))
    assert relative_error(found.weights, expected.weights) < 1e-6


def test_rematerialisation_keeps_less_for_the_backward_pass():
    def kept(**options):
        classifier = modules.as_classifier(build("small_vit", **options))
        pull_back = jax.eval_shape(lambda images: jax.vjp(classifier, images)[1], np.zeros((512, 8, 8, 3), np.float32))
        return sum(leaf.size for leaf in jax.tree.leaves(pull_back))

    assert kept(model__rematerialize=True) < kept() / 4


def test_fused_attention_is_the_librarys_and_gives_the_same_logits(monkeypatch):
    calls, library = [], jax.nn.dot_product_attention
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda *a, **k: calls.append(k) or library(*a, **k))
    plain, fused = (build("small_vit", model__dtype="bfloat16", model__fused_attention=on) for on in (False, True))
    apply, images = jax.jit(lambda classifier, images: classifier(images)), IMAGES[0] / np.float32(255)
    calls.clear()  # building traces each network once
    expected = apply(modules.as_classifier(plain), images)
    assert not calls
    assert relative_error(apply(modules.as_classifier(fused), images), expected) < 0.03 and calls
    with pytest.raises(arobust.UserError, match="bfloat16"):
        build("small_vit", model__fused_attention=True)
