"""What GPUs and TPUs are given, as far as that can be told without one."""

import dataclasses
import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax._src.cudnn import fused_attention_stablehlo as cudnn

import arobust
from arobust.adapters import modules
from arobust.config import parsing
from arobust.models import layers, zoo
from arobust.models.layers import norms
from arobust.runtime import devices
from arobust.training.step import compile_step, first_state, initial_state
from arobust.weights import networks
from tests.helpers import TinyNet, relative_error, tiny_config
from tests.models.expected import FUSING_FAMILIES, cases, smallest_size
from tests.rotation import in_rotation
from tests.training.helpers import BATCH, IMAGES, LABELS, make_plan, take_steps


def build(name, **options):
    return networks.build(parsing.to_settings(tiny_config(model__name=name, **options)), 10)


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
@pytest.mark.parametrize(("method", "mode"), [("pgd", "eval"), ("trades", "train")])
def test_a_gpus_step_computes_what_a_cpus_does(method, mode, monkeypatch):
    model, plan = EveryConvolution(), make_plan(method, mode=mode, norm="l2", eps=1.0)
    expected, expected_metrics = take_steps(model, plan, steps=2)
    monkeypatch.setattr(devices, "is_cpu", lambda mesh: False)
    monkeypatch.setattr(devices, "is_gpu", lambda mesh: True)
    found, metrics = take_steps(model, plan, steps=2)
    assert relative_error(found.weights, expected.weights) < 1e-4
    np.testing.assert_allclose(jax.tree.leaves(metrics), jax.tree.leaves(expected_metrics), rtol=1e-4)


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


def lowered_step(name, plan):
    """A bfloat16 training step as CUDA's compiler gets it. No weights are made."""
    size, mesh = smallest_size(name), devices.data_mesh(jax.devices()[:1])
    model = nnx.eval_shape(lambda: arobust.create_model(name, num_classes=10, image_size=size, dtype="bfloat16"))
    plan = dataclasses.replace(plan, image_size=size)
    state = nnx.eval_shape(lambda model: first_state(model, plan), model)
    traced = compile_step(model, plan, mesh).trace(state, np.zeros((BATCH, size, size, 3), np.uint8), LABELS[0])
    return traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("name", cases(quick=("small_vit",)))
def test_a_bfloat16_step_has_no_float32_product(name):
    products = re.findall(
        r"stablehlo.(?:dot_general|convolution).* : \(tensor<(\w+)>, tensor<(\w+)>\)", lowered_step(name, make_plan())
    )
    wide = [shapes for shapes in products if not all(shape.endswith("bf16") for shape in shapes)]
    if zoo.find(name).family == "vitae":  # Its Performer takes the exponential of products with 32 random features.
        assert 0 < len(wide) < len(products) / 4
        wide = [shapes for shapes in wide if not {"32", "64"} & set("x".join(shapes).split("x"))]
    assert products and not wide


FUSING = [name for name, entry in zoo.MODELS.items() if entry.family in FUSING_FAMILIES]


@pytest.mark.parametrize("name", in_rotation(FUSING, 3, quick=["small_vit"]))
def test_fused_attention_traces_through_the_cudnn_wrapper(name, monkeypatch):
    size, calls = zoo.find(name).image_size, []
    model = nnx.eval_shape(lambda: arobust.create_model(name, num_classes=10, image_size=size, dtype="bfloat16"))
    model.fused_attention, check = True, cudnn.check_is_flash_attention
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(cudnn, "check_is_flash_attention", lambda *a, **k: calls.append(a) or check(*a, **k))
    jax.clear_caches()
    gradient = jax.grad(lambda images, classifier: classifier(images).sum())
    images = jax.ShapeDtypeStruct((2, size, size, 3), np.float32)
    assert jax.eval_shape(gradient, images, modules.as_classifier(model)).shape == images.shape
    assert any(len(queries) > 1 for queries, *_ in calls)  # `has_cudnn` tries a batch of one


@pytest.mark.slow
@pytest.mark.parametrize(("queries", "keys"), [(5, 5), (4, 3), (1, 4)])
def test_the_token_that_evens_out_a_length_changes_nothing(queries, keys):
    rng = np.random.default_rng(0)
    parts = [jnp.asarray(rng.normal(size=(2, 2, n, 8)), jnp.bfloat16) for n in (queries, keys, keys)]

    def answer(fused):
        with layers.fused_attention(fused) as fusion:
            mixed, pull_back = jax.vjp(layers.attend, *parts)
        assert fusion.used == fused
        return jax.tree.map(np.float32, (mixed, pull_back(mixed)))

    assert relative_error(answer(True), answer(False)) < 0.02


@pytest.mark.parametrize(
    ("capability", "tokens", "fuses"), [("7.5", 2, 0), ("gfx90a", 2, 0), ("10.0", 2, 1), ("9.0", 1, 0)]
)
def test_attention_is_not_fused_where_cudnn_would_refuse(monkeypatch, capability, tokens, fuses):
    monkeypatch.setattr(jax, "local_devices", lambda: [SimpleNamespace(compute_capability=capability)])
    with layers.fused_attention(True) as fusion:
        jax.eval_shape(lambda x: layers.attend(x, x, x), jax.ShapeDtypeStruct((1, 1, tokens, 8), jnp.bfloat16))
    assert fusion.used == fuses


@pytest.mark.parametrize(("warmup_epochs", "known"), [(0, True), (2, False)])
def test_the_attacks_loop_has_a_known_length_unless_it_warms_up(warmup_epochs, known):
    model, plan, mesh = TinyNet(), make_plan(warmup_epochs=warmup_epochs), devices.data_mesh(jax.devices()[:1])
    program = str(compile_step(model, plan, mesh).trace(first_state(model, plan), IMAGES[0], LABELS[0]).jaxpr)
    assert ("while[" not in program) == known


def test_batch_statistics_in_one_pass_are_those_of_two_and_take_one_exchange():
    rows = np.random.default_rng(0).normal([0, 3, 1000], [1, 0.1, 1], (4096, 3)).astype(np.float32)
    near, mesh = np.float32([0, 0, 990]), devices.data_mesh()
    compiled = jax.jit(norms.moments_in_one_pass).lower(devices.put(rows, devices.batched(mesh)), near).compile()
    mean, variance = compiled(rows, near)
    np.testing.assert_allclose(mean[0], rows.mean(0, np.float64), atol=1e-4)
    np.testing.assert_allclose(variance[0], rows.var(0, np.float64), rtol=1e-3)
    assert len(re.findall(r" all-reduce(-start)?\(", compiled.as_text())) == (mesh.size > 1)
