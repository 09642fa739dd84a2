"""One training step, attack and update together, as one compiled program over all devices."""

from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import Mesh

from arobust.adapters import modules
from arobust.adapters.modules import Weights
from arobust.attacks.base import Trial, example_keys
from arobust.kernels import gpu
from arobust.runtime import devices
from arobust.training import awp, freezing, schedules, soft_labels
from arobust.training.gradients import GradientTaker, Metrics, split_weights
from arobust.training.optimizer import build_optimizer, subject_to_decay
from arobust.training.plan import TrainingPlan


class TrainState(NamedTuple):
    """Everything that a step changes. `buffers` get no gradient: they are running statistics or frozen weights."""

    step: jax.Array
    params: Weights
    buffers: Weights
    optimizer: optax.OptState
    average: Weights  # of parameters and buffers; empty unless the plan asks for it
    objective: Any

    @property
    def weights(self) -> Weights:
        """The weights that are evaluated and exported: the average if there is one, and else the trained ones."""
        return self.average or self.params | self.buffers


def first_state(model: nnx.Module, plan: TrainingPlan) -> TrainState:
    """Returns the state before the first step. It shares its arrays with the model."""
    params, buffers = split_weights(model, freezing.frozen_names(model, plan.train.freeze))
    average = params | buffers if plan.train.average_decay else {}
    own = jax.tree.map(jnp.asarray, plan.objective.init()) if plan.total_steps else ()
    return TrainState(jnp.int32(0), params, buffers, build_optimizer(plan).init(params), average, own)


def initial_state(model: nnx.Module, plan: TrainingPlan, mesh: Mesh) -> TrainState:
    """Returns a copy of the first state on the devices, for the steps to overwrite."""
    return devices.put(jax.device_get(first_state(model, plan)), devices.replicated(mesh), may_alias=False)


class StepKeys(NamedTuple):
    """A step's random keys: one for the attack on each image, and one for each other use."""

    attacks: jax.Array
    dropout: jax.Array
    objective: jax.Array
    cutmix: jax.Array


def step_keys(seed: int, step: jax.Array, batch_size: int) -> StepKeys:
    root = jax.random.fold_in(jax.random.key(seed), step)
    attack_key, model_key = jax.random.split(root)
    more = jax.random.split(jax.random.fold_in(root, 2))  # apart, so that stored runs resume with the keys they had
    return StepKeys(example_keys(attack_key, jnp.arange(batch_size)), model_key, *more)


def compile_step(model: nnx.Module, plan: TrainingPlan, mesh: Mesh) -> jax.stages.Wrapped:
    """Returns the jitted `step(state, uint8 images, labels)`, which gives the next state and the metrics.

    Only the structure of `model` is used. The weights are those of the state.
    """
    optimizer = build_optimizer(plan)

    def step(state: TrainState, images: jax.Array, labels: jax.Array) -> tuple[TrainState, Metrics]:
        chex.assert_shape(images, (plan.train.batch_size, None, None, None))
        chex.assert_shape(labels, (plan.train.batch_size,))
        chex.assert_type(images, jnp.uint8)
        keys, targets = step_keys(plan.seed, state.step, len(images)), labels
        if plan.train.cutmix:
            images, targets = soft_labels.cutmix(keys.cutmix, images, labels, plan.classes)
            labels = targets.argmax(-1).astype(labels.dtype)
        trials = Trial(images.astype(jnp.float32) / 255, labels, targets, keys.attacks)
        taker = GradientTaker(model, plan, mesh, state.step, trials, (keys.dropout, keys.objective))

        at, found = state.params, taker.take(state.params, state.buffers, state.objective)
        if plan.train.awp_gamma:  # Its direction is the whole batch's, over all devices and accumulation steps.
            at = awp.perturb(at, found.gradients, plan.train, taker.epoch)
            found = taker.take(at, state.buffers, state.objective, found)

        gradients, gradient_norm = found.gradients, optax.tree.norm(found.gradients)
        if devices.is_gpu(mesh):
            gradients, gradient_norm = gpu.arrange_for_update(gradients)
        decayed, loss = subject_to_decay(plan, at), found.metrics["loss"]
        updates, optimizer_state = optimizer.update(gradients, state.optimizer, decayed, value=loss)
        params, buffers = optax.apply_updates(state.params, updates), found.buffers
        average = state.average and schedules.update_average(plan, state.step, state.average, params | buffers)
        average |= {name: buffers[name] for name in taker.frozen if average}  # Averaging would round them.
        new_state = TrainState(state.step + 1, params, buffers, optimizer_state, average, found.objective)
        chex.assert_trees_all_equal_shapes_and_dtypes(state, new_state)
        metrics = found.metrics | {"gradient_norm": gradient_norm}
        return new_state, metrics | {"learning_rate": jnp.asarray(schedules.learning_rate(plan)(state.step))}

    whole, split = devices.replicated(mesh), devices.batched(mesh)
    return jax.jit(
        step,
        in_shardings=(whole, split, split),
        out_shardings=whole,
        donate_argnums=0,
        compiler_options=devices.compiler_options(mesh, built_in=modules.is_built_in(model)),
    )
