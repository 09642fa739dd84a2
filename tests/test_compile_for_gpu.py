"""Compiles small networks for H100s, as `benchmarks.compile_for_gpu` does the large ones."""

import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import arobust
from arobust.adapters import modules
from arobust.models import layers
from benchmarks.compile_for_gpu import hlo
from tests.helpers import ROOT, TinyNet

STALLED_SECONDS = 600  # Each program takes under a minute. One that stalls takes hours.
TRANSFORMER = ["--config.model.name=metaformer", "--config.model.options.depth=3"]


class HandWrittenNorms(nnx.Module):
    """A user's network, with as many layer norms of two passes as stall XLA's GPU compiler."""

    def __init__(self, rngs):
        self.embed, self.head = nnx.Conv(3, 64, (7, 7), 4, rngs=rngs), nnx.Linear(64, 10, rngs=rngs)
        self.blocks = nnx.List(nnx.Linear(64, 64, rngs=rngs) for _ in range(3))

    def __call__(self, images):
        def norm(x):
            return (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(jnp.var(x, -1, keepdims=True) + 1e-5)

        x = norm(self.embed(images))
        for block in self.blocks:
            x = x + block(norm(x))
        return self.head(norm(x).mean((1, 2)))


def python(*words):
    environment = os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "False", "JAX_PLATFORMS": "cpu"}
    options = {"cwd": ROOT, "env": environment, "capture_output": True, "text": True, "timeout": STALLED_SECONDS}
    return subprocess.run([sys.executable, *words], **options)


def compiled(tmp_path, *flags):
    """Returns the training step's HLO, and the kernels and exchanges of its iteration, its rest and a round."""
    done = python("-m", "benchmarks.compile_for_gpu", "--config=cifar10_pvtv2", f"--hlo={tmp_path}/step.hlo", *flags)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = re.findall(r"\| (attack iteration|rest|all) \| (\d+) \| [\d,]+ \| (\d+) \|", done.stdout)
    assert [part for part, *_ in rows] == ["attack iteration", "rest", "all"], done.stdout
    return (tmp_path / "step.hlo").read_text(), *([int(row[column]) for row in rows] for column in (1, 2))


@pytest.mark.gpu_compiler
def test_a_transformer_gets_a_kernel_for_each_pass_of_each_norm(tmp_path):
    text, kernels, exchanges = compiled(tmp_path, *TRANSFORMER)
    fusions = re.findall(r"^%\S+ \(.*?^\}", text, re.MULTILINE | re.DOTALL)
    assert max(fusion.count(" rsqrt(") for fusion in fusions) == 1
    assert kernels[0] <= 120 and kernels[1] <= 270 and not any(exchanges), kernels  # a tenth above jax 0.12.1's


@pytest.mark.gpu_compiler
def test_a_cnn_on_eight_cards_attacks_with_fused_convolutions_and_no_exchange(tmp_path):
    text, kernels, exchanges = compiled(
        tmp_path, "--config.model.name=small_cnn", "--config.model.dtype=bfloat16", "--cards=8"
    )
    assert text.count('"activation_mode":"kRelu"') == 3
    assert kernels[0] <= 25 and exchanges[0] == exchanges[2] == 0 < exchanges[1]


@pytest.mark.gpu_compiler
def test_a_users_own_norms_stall_neither_training_nor_evaluation(tmp_path):
    text = compiled(tmp_path, "--config.model.name=tests.test_compile_for_gpu:HandWrittenNorms")[0]
    assert " rsqrt(" in text and '"kind":"__triton"' not in text


@pytest.mark.gpu_compiler
def test_a_network_of_the_zoo_compiles_under_a_users_own_jit():
    done = python(
        "-c",
        """if True:
        import arobust, jax
        from flax import nnx
        from arobust.runtime import devices
        from benchmarks.compile_for_gpu import cards
        model = arobust.create_model("pvtv2_b1_cifar", num_classes=10, image_size=32)
        graph, weights = nnx.split(model.network.stages[0])
        place = devices.replicated(cards.h100_mesh(1))
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=place), weights)
        gradient = jax.grad(lambda images, weights: (nnx.merge(graph, weights)(images) ** 3).sum())
        print(jax.jit(gradient).lower(jax.ShapeDtypeStruct((128, 32, 32, 3), "float32"), shapes).compile().as_text())
        """,
    )
    assert done.stdout.count('"kind":"__triton"') >= 2 * 8, done.stderr  # both passes of its eight norms


@pytest.mark.gpu_compiler
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--cards=3"], "batch"),
        (["--config.train.epoch=1"], "train.epochs"),
        (["--only=evaluation", "--hlo=step.hlo"], "no training step"),
        (["--hlo=nowhere/step.hlo"], "a folder that exists"),
    ],
)
def test_a_mistake_is_named(flags, cause):
    done = python("-m", "benchmarks.compile_for_gpu", "--config=cifar10_pvtv2", *flags)
    assert done.returncode == 2 and cause in done.stderr and "Traceback" not in done.stderr


def test_only_networks_without_any_code_of_a_user_are_built_in():
    class Wrapper(layers.Level):
        pass

    model = nnx.eval_shape(lambda: arobust.create_model("vit_cifar", num_classes=10, image_size=32, depth=1))
    assert layers.rematerialize_blocks(model) and modules.is_built_in(model)
    others = TinyNet(), Wrapper(model, []), layers.Chain([nnx.LayerNorm(3, rngs=nnx.Rngs(0))]), lambda x: model(x)
    assert not any(map(modules.is_built_in, others))


def test_counting_a_program_whose_answer_is_known():
    text = """
%turn (p: (f32[4])) -> (f32[4]) {
  %p = (f32[4]{0}) parameter(0)
  %x = f32[4]{0} get-tuple-element(%p), index=0
  %y = (bf16[2,3]{1,0}, u8[999]{0}) custom-call(%x, %x), custom_call_target="__cudnn$convForward"
  ROOT %z = pred[] fusion(%x), kind=kLoop, calls=%fused
}

ENTRY %main (a: f32[4]) -> f32[4] {
  %a = f32[4]{0} parameter(0)
  %w = (f32[4]{0}) while(%a), condition=%c, body=%turn, metadata={op_name="jit(step)/attack/while"}
  %v = (f32[4]{0}) while(%a), condition=%c, body=%turn, backend_config={"known_trip_count":{"n":"5"}}
  %s = f32[4]{0} all-reduce-start(%a), to_apply=%sum
  ROOT %d = f32[4]{0} all-reduce-done(%s)
}
"""
    turn = (12 + 2 * 16) + (1 + 16)
    assert hlo.count(text) == ([hlo.Work(2, turn, 0)], hlo.Work(5 * 2 + 1, 5 * turn + 2 * 16, 1))
