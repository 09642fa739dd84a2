import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from arobust.config.schema import OptimizerSettings
from arobust.training import schedules
from arobust.training.optimizer import build_optimizer, subject_to_decay
from tests.training.helpers import changed, make_plan


def plan_of(total_steps, **optimizer):
    plan = changed(make_plan(optimizer=OptimizerSettings(**optimizer)), epochs=total_steps)
    return dataclasses.replace(plan, steps_per_epoch=1)


def test_the_learning_rate_follows_the_papers_schedule():
    rate = schedules.learning_rate(plan_of(10_000))
    assert [rate(s) for s in (0, 399, 799, 10_000)] == pytest.approx([1e-3 / 800, 5e-4, 1e-3, 5e-6], rel=1e-4)
    assert rate(5400) == pytest.approx((1e-3 + 5e-6) / 2, rel=1e-3)


def test_rices_steps():
    rate = schedules.learning_rate(plan_of(200, schedule="step", learning_rate=0.1, warmup_fraction=0))
    assert [rate(s) for s in (0, 99, 100, 149, 150, 199)] == pytest.approx([0.1, 0.1, 0.01, 0.01, 0.001, 0.001])


def test_drops_on_the_same_step_both_count():
    rate = schedules.learning_rate(plan_of(4, schedule="step", learning_rate=1.0, drops=(0.5, 0.55)))
    assert [rate(s) for s in range(4)] == pytest.approx([1, 1, 0.01, 0.01])


def test_wongs_triangle():
    shape = {"schedule": "triangle", "warmup_fraction": 0.5, "final_learning_rate": 0}
    plan, steps = plan_of(100, learning_rate=0.2, peak_momentum=0.8, **shape), (0, 25, 50, 75, 100)
    assert list(map(schedules.learning_rate(plan), steps)) == pytest.approx([0, 0.1, 0.2, 0.1, 0])
    assert list(map(schedules.momentum(plan), steps)) == pytest.approx([0.9, 0.85, 0.8, 0.85, 0.9])


WANGS = {"schedule": "one_cycle", "learning_rate": 0.2, "final_learning_rate": 8e-7}
WANGS |= {"momentum": 0.95, "peak_momentum": 0.85}


def test_wangs_cosine_cycle():
    plan, steps = plan_of(400, warmup_fraction=0.025, **WANGS), (0, 3, 9, 204, 399)
    assert list(map(schedules.learning_rate(plan), steps)) == pytest.approx([0.008, 0.056, 0.2, 0.1, 8e-7], rel=1e-5)
    assert list(map(schedules.momentum(plan), steps)) == pytest.approx([0.95, 0.925, 0.85, 0.9, 0.95])


@pytest.mark.slow
def test_nesterov_under_one_cycle_is_pytorchs():
    torch = pytest.importorskip("torch", reason="needs the `torch` extra")
    plan = plan_of(10, name="sgd", nesterov=True, weight_decay=0.1, warmup_fraction=0.3, **WANGS)
    params, theirs = {"kernel": jnp.ones((2, 2))}, torch.ones(2, 2, requires_grad=True)
    ours, optimizer = build_optimizer(plan), torch.optim.SGD([theirs], momentum=0.9, weight_decay=0.1, nesterov=True)
    state, cycle = ours.init(params), torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.2, total_steps=10)
    for gradient in np.random.default_rng(0).standard_normal((10, 2, 2), np.float32):
        updates, state = ours.update({"kernel": gradient}, state, params)
        params, theirs.grad = {"kernel": params["kernel"] + updates["kernel"]}, torch.tensor(gradient)
        optimizer.step()
        cycle.step()
    np.testing.assert_allclose(params["kernel"], theirs.detach(), rtol=1e-5)


@pytest.mark.parametrize("name", ["sgd", "adamw", pytest.param("muon", marks=pytest.mark.slow)])
def test_norms_and_biases_can_be_spared_the_decay(name):
    plan = plan_of(9, name=name, learning_rate=1.0, warmup_fraction=0, weight_decay=0.5, decay_norms_and_biases=False)
    shapes = {"a.kernel": (2, 2), "head.kernel": (2, 2), "norm.scale": (2,), "attention.bias": (2, 2)}
    params, optimizer = {key: jnp.ones(shape) for key, shape in shapes.items()}, build_optimizer(plan)
    no_gradient = {key: 0 * value for key, value in params.items()}
    updates, _ = optimizer.update(no_gradient, optimizer.init(params), subject_to_decay(plan, params))
    assert [float(updates[key].mean()) for key in shapes] == [-0.5, -0.5, 0, 0]


def test_muon_orthogonalises_a_matrix_whatever_its_name_and_layout():
    plan = plan_of(9, name="muon", learning_rate=1.0, warmup_fraction=0, weight_decay=0)
    gradient = np.random.default_rng(0).standard_normal((3, 3, 2, 8), np.float32)
    flat = gradient.reshape(18, 8)
    gradients = {
        "a.kernel": gradient,
        "weight": flat,
        "leaves.0": gradient.transpose(3, 2, 0, 1),
        "pos_embedding": flat,
    }

    def update(plan):
        optimizer = build_optimizer(plan)
        return jax.jit(optimizer.update)(gradients, optimizer.init(gradients), gradients)[0]

    found = update(plan)
    np.testing.assert_allclose(found["weight"], found["a.kernel"].reshape(18, 8), atol=1e-4)
    np.testing.assert_allclose(found["leaves.0"].transpose(2, 3, 1, 0), found["a.kernel"], atol=1e-4)
    # Adam's first step has one size everywhere.
    assert np.abs(found["pos_embedding"]).std() < 1e-3 < 0.05 < np.abs(found["weight"]).std()
    assert np.abs(update(dataclasses.replace(plan, is_from_format_1=True))["weight"]).std() < 1e-3
