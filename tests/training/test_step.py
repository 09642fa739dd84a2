import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import arobust
from arobust.adapters import microbatches, modules
from arobust.runtime import devices
from tests.helpers import TinyNet, relative_error
from tests.training.helpers import IMAGES, LABELS, PLAIN_SGD, gradients, make_plan, take_steps


@pytest.mark.parametrize(
    ("method", "norm"),
    [
        ("pgd", "linf"),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [("pgd", "l1"), ("trades", "l2")]),
    ],
)
def test_one_device_and_four_agree(method, norm):
    model, plan = TinyNet(), make_plan(method, norm=norm, eps=0.05 if norm == "linf" else 0.5)
    (one, [one_metrics]), (four, [four_metrics]) = (take_steps(model, plan, device_count=n) for n in (1, 4))
    assert four_metrics["loss"] == pytest.approx(one_metrics["loss"], rel=1e-5)
    # TRADES in L2 first steps along a difference of nearly equal probabilities, scaled to unit length. On a single
    # device, changing the last bit of the head's weights moves its gradients by 7e-5.
    tolerance = 5e-4 if (method, norm) == ("trades", "l2") else 1e-5
    assert relative_error(gradients(model, four), gradients(model, one)) < tolerance
    assert relative_error(four.buffers, one.buffers) < 1e-5


@pytest.mark.slow
@pytest.mark.on_cpu
def test_attacking_in_microbatches_changes_nothing(monkeypatch):
    model, plan = TinyNet(), make_plan("pgd")
    whole, _ = take_steps(model, plan)
    monkeypatch.setattr(microbatches, "_MICROBATCH_PIXELS", 2 * 8 * 8)
    monkeypatch.setattr(microbatches, "_LEAST_MICROBATCH_IMAGES", 1)
    assert microbatches.count_microbatches(IMAGES[0].shape, devices.data_mesh(jax.devices()[:2])) > 1
    in_microbatches, _ = take_steps(model, plan, device_count=2)
    assert relative_error(gradients(model, in_microbatches), gradients(model, whole)) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["eval", "train"])
def test_a_pgd_step_updates_the_statistics_exactly_once(mode):
    model = TinyNet()
    state, _ = take_steps(model, make_plan(eps=0.0, mode=mode))
    features = model.conv.conv(IMAGES[0].astype(np.float32) / 255)
    np.testing.assert_allclose(state.buffers["conv.norm.mean"], 0.1 * features.mean(axis=(0, 1, 2)), rtol=1e-4)


class Contrary(nnx.Module):
    """Linear, with a slope whose sign depends on the mode. It counts its passes in training mode."""

    def __init__(self):
        self.slope, self.passes, self.deterministic = nnx.Param(jnp.float32(0.01)), nnx.BatchStat(jnp.zeros(())), True

    def __call__(self, images):
        if not self.deterministic:
            self.passes[...] += 1
        lead = (-1 if self.deterministic else 1) * self.slope[...] * images.sum(axis=(1, 2, 3))
        return lead[:, None] * (jnp.arange(10) == 0)


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "direction"), [("train", 1), ("eval", -1)])
def test_the_attack_sees_the_network_in_its_mode(mode, direction):
    """In training mode the worst change darkens the images of class 0 and brightens all others."""
    state, [metrics] = take_steps(Contrary(), make_plan(eps=0.05, steps=5, mode=mode))
    is_first = LABELS[0] == 0
    worst = np.clip(IMAGES[0] / 255 + direction * np.where(is_first, -0.05, 0.05)[:, None, None, None], 0, 1)
    lead = 0.01 * worst.sum(axis=(1, 2, 3))
    assert metrics["loss"] == pytest.approx((np.log(np.exp(lead) + 9) - is_first * lead).mean(), rel=1e-5)
    assert state.buffers["passes"] == 1


@pytest.mark.slow
def test_accumulation_gives_the_whole_batchs_gradient():
    model = arobust.create_model("small_vit", num_classes=10, image_size=8)
    (whole, [metrics]), (parts, [mean]) = (take_steps(model, make_plan(accumulation_steps=n), 1, n) for n in (1, 2))
    assert relative_error(gradients(model, parts), gradients(model, whole)) < 1e-5
    assert mean["loss"] == pytest.approx(metrics["loss"], rel=1e-5)


def test_clipping_bounds_the_update():
    model = TinyNet()
    state, [metrics] = take_steps(model, make_plan("vanilla", dataclasses.replace(PLAIN_SGD, clip_norm=0.01)))
    assert metrics["gradient_norm"] > 0.1
    assert sum(np.square(g).sum() for g in gradients(model, state).values()) ** 0.5 == pytest.approx(0.01, rel=1e-3)


@pytest.mark.slow
def test_the_attack_warms_up_in_one_compiled_program():
    _, history = take_steps(TinyNet(), make_plan(eps=0.06, steps=6, warmup_epochs=1.5), steps=4)
    assert [m["attack_eps"] for m in history] == pytest.approx([0.02, 0.04, 0.06, 0.06])
    assert [m["attack_steps"] for m in history] == [2, 4, 6, 6]


@pytest.mark.slow
def test_bfloat16_training_keeps_float32_weights():
    half, full = (
        arobust.create_model("small_cnn", num_classes=10, image_size=8, dtype=t) for t in ("bfloat16", "float32")
    )
    (state, [found]), (_, [expected]) = take_steps(half, make_plan()), take_steps(full, make_plan())
    assert {value.dtype for value in state.weights.values()} == {np.dtype("float32")}
    assert 0 < abs(found["loss"] - expected["loss"]) < 0.02


@pytest.mark.slow
def test_the_average_follows_its_formula_and_leaves_training_alone():
    model, plan = TinyNet(), make_plan("vanilla")
    averaged, _ = take_steps(
        model, dataclasses.replace(plan, train=dataclasses.replace(plan.train, average_decay=0.2)), 3
    )
    expected = modules.get_weights(model)
    for steps, decay in enumerate((1 / 10, 2 / 11, 0.2), start=1):
        plain, _ = take_steps(model, plan, steps)
        expected = {name: decay * value + (1 - decay) * plain.weights[name] for name, value in expected.items()}
    assert relative_error(averaged.weights, expected) < 1e-6 < relative_error(averaged.weights, plain.weights)
    assert relative_error(averaged.params, plain.params) < 1e-6


@pytest.mark.slow
def test_muon_evens_out_a_kernels_update_and_leaves_the_head_to_adam():
    model = TinyNet()
    state, _ = take_steps(model, make_plan("vanilla", dataclasses.replace(PLAIN_SGD, name="muon")))
    moved = gradients(model, state)
    # Five Newton-Schulz steps bring every singular value within a third of 1, before the scaling by 0.2 sqrt(27).
    assert np.linalg.svdvals(moved["conv.conv.kernel"].reshape(27, 4)) == pytest.approx([0.2 * 27**0.5] * 4, rel=0.35)
    # Adam's first step is a sign, and Nesterov's momentum makes it 1 + 0.9 / 1.9 long.
    assert np.median(np.abs(moved["head.kernel"])) == pytest.approx(1 + 0.9 / 1.9, rel=1e-3)
