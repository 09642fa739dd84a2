import dataclasses

import jax
import numpy as np
from flax import nnx

from arobust.adapters import modules
from arobust.config.schema import AttackSettings, OptimizerSettings, TrainSettings
from arobust.runtime import devices
from arobust.training.plan import TrainingPlan
from arobust.training.step import compile_step, initial_state

BATCH = 16
_rng = np.random.default_rng(0)
IMAGES = _rng.integers(256, size=(4, BATCH, 8, 8, 3), dtype=np.uint8)
LABELS = _rng.integers(10, size=(4, BATCH), dtype=np.int32)
# One such step moves the parameters by exactly minus their gradients.
PLAIN_SGD = OptimizerSettings("sgd", learning_rate=1.0, warmup_fraction=0.0, weight_decay=0.0, momentum=0.0)


def make_plan(method="pgd", optimizer=PLAIN_SGD, accumulation_steps=1, **attack):
    train = TrainSettings(method, epochs=2, batch_size=BATCH, accumulation_steps=accumulation_steps)
    return TrainingPlan(
        3,
        2,
        train,
        optimizer,
        AttackSettings(**{"eps": 0.05, "steps": 3, "relative_step_size": 0.4, **attack}),
        image_size=8,
        classes=10,
    )


def changed(plan, **train):
    return dataclasses.replace(plan, train=dataclasses.replace(plan.train, **train))


def gradients(model, state):
    """What one step of PLAIN_SGD has subtracted from the model's parameters."""
    return jax.tree.map(np.subtract, modules.get_weights(model, nnx.Param), state.params)


def take_steps(model, plan, steps=1, device_count=1):
    """The last state, and each step's metrics."""
    mesh = devices.data_mesh(jax.devices()[:device_count])
    step, state, history = compile_step(model, plan, mesh), initial_state(model, plan, mesh), []
    for batch in zip(IMAGES[:steps], LABELS, strict=False):
        batch = jax.device_put(batch, devices.batched(mesh))
        with jax.transfer_guard("disallow"):
            state, metrics = step(state, *batch)
        history.append(jax.device_get(metrics))
    return jax.device_get(state), history
