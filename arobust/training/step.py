"""One training step, attack and update together, as one compiled program over all devices."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import Mesh

from arobust.attacks.base import example_keys
from arobust.runtime import devices, modules
from arobust.runtime.modules import Weights
from arobust.training import objectives, schedules
from arobust.training.optimizer import build_optimizer
from arobust.training.plan import TrainingPlan

# How many pixels a CPU attacks at a time. Beyond it, activations outgrow the cache.
CPU_PIECE_PIXELS = 32 * 32 * 32
CPU_LEAST_PIECE_IMAGES = 4  # with fewer, the time goes on reading the weights

Metrics = dict[str, jax.Array]


class TrainState(NamedTuple):
    """Everything that a step changes. `buffers` are the weights that have no gradient, such as running statistics."""

    step: jax.Array
    params: Weights
    buffers: Weights
    optimizer: optax.OptState
    average: Weights  # of parameters and buffers; empty unless the plan asks for it

    @property
    def weights(self) -> Weights:
        """The weights that are evaluated and exported: the average if there is one, and else the trained ones."""
        return self.average or self.params | self.buffers


def initial_state(model: nnx.Module, plan: TrainingPlan, mesh: Mesh) -> TrainState:
    """Returns the state before the first step. It is a copy of the model's weights, since steps overwrite it."""
    params, buffers = _split(model)
    average = params | buffers if plan.train.average_decay else {}
    state = TrainState(jnp.int32(0), params, buffers, build_optimizer(plan).init(params), average)
    return devices.put(jax.device_get(state), devices.replicated(mesh), may_alias=False)


def step_keys(seed: int, step: jax.Array, batch_size: int) -> tuple[jax.Array, jax.Array]:
    """Returns a step's random keys: one for the attack on each image, and one for the model's dropout."""
    attack_key, model_key = jax.random.split(jax.random.fold_in(jax.random.key(seed), step))
    return example_keys(attack_key, jnp.arange(batch_size)), model_key


def compile_step(model: nnx.Module, plan: TrainingPlan, mesh: Mesh) -> jax.stages.Wrapped:
    """Returns the jitted `step(state, uint8 images, labels)`, which gives the next state and the metrics.

    Only the structure of `model` is used. The weights are those of the state.
    """
    optimizer, parts = build_optimizer(plan), plan.train.accumulation_steps

    def step(state: TrainState, images: jax.Array, labels: jax.Array) -> tuple[TrainState, Metrics]:
        chex.assert_shape(images, (plan.train.batch_size, None, None, None))
        chex.assert_shape(labels, (plan.train.batch_size,))
        chex.assert_type(images, jnp.uint8)
        keys, model_key = step_keys(plan.seed, state.step, len(images))
        batch = _Batch(images.astype(jnp.float32) / 255, labels, keys)

        def add_part(total: tuple, part: tuple[_Batch, jax.Array]) -> tuple[tuple, Metrics]:
            buffers, gradients = total
            more, buffers, metrics = _gradients(model, plan, mesh, state._replace(buffers=buffers), *part)
            return (buffers, optax.tree.add_scale(gradients, 1 / parts, more)), metrics

        if parts == 1:
            gradients, buffers, metrics = _gradients(model, plan, mesh, state, batch, model_key)
        else:
            start = state.buffers, optax.tree.zeros_like(state.params)
            dealt = objectives.deal(batch, parts), jax.random.split(model_key, parts)
            (buffers, gradients), metrics = jax.lax.scan(add_part, start, dealt)
            metrics = jax.tree.map(jnp.mean, metrics)

        updates, optimizer_state = optimizer.update(gradients, state.optimizer, state.params)
        params = optax.apply_updates(state.params, updates)
        average = state.average and schedules.update_average(plan, state.step, state.average, params | buffers)
        new_state = TrainState(state.step + 1, params, buffers, optimizer_state, average)
        chex.assert_trees_all_equal_shapes_and_dtypes(state, new_state)
        metrics["gradient_norm"] = optax.tree.norm(gradients)
        metrics["learning_rate"] = jnp.asarray(schedules.learning_rate(plan)(state.step))
        return new_state, metrics

    whole, split = devices.replicated(mesh), devices.batched(mesh)
    return jax.jit(
        step,
        in_shardings=(whole, split, split),
        out_shardings=whole,
        donate_argnums=0,
        compiler_options=devices.compiler_options(mesh),
    )


class _Batch(NamedTuple):
    images: jax.Array
    labels: jax.Array
    keys: jax.Array


def _gradients(
    model: nnx.Module, plan: TrainingPlan, mesh: Mesh, state: TrainState, batch: _Batch, key: jax.Array
) -> tuple[Weights, Weights, Metrics]:
    """Attacks one batch, and returns the loss's gradients, the updated buffers and the metrics."""

    def network(params: Weights, *, training: bool, key: jax.Array) -> nnx.Module:
        copy = modules.with_weights(modules.in_mode(model, training=training), params | state.buffers)
        modules.reseed(copy, key)
        return copy

    attack_key, update_key = jax.random.split(key)
    perturbed, metrics = batch.images, {}
    if plan.train.method != "vanilla":
        attack, training = schedules.attack_at(plan, state.step), plan.attack.mode == "train"

        def classifier(images: jax.Array) -> jax.Array:
            # A fresh copy for each call, so that the attack cannot move the running statistics.
            return modules.logits(network(state.params, training=training, key=attack_key), images, training=training)

        # In training mode batch norm ties the images together.
        pieces = 1 if training else count_pieces(batch.images.shape, mesh)
        perturbed = objectives.perturb(classifier, attack, *batch, pieces)
        metrics = {"attack_eps": attack.threat.eps, "attack_steps": attack.steps}

    def objective(params: Weights) -> tuple[jax.Array, tuple[Weights, jax.Array]]:
        trained = network(params, training=True, key=update_key)
        loss, logits = objectives.loss_and_logits(plan.train, trained, batch.images, perturbed, batch.labels)
        return loss, (_split(trained)[1], (logits.argmax(-1) == batch.labels).mean())

    (loss, (buffers, accuracy)), gradients = jax.value_and_grad(objective, has_aux=True)(state.params)
    return gradients, buffers, {"loss": loss, "accuracy": accuracy, **metrics}


def _split(model: nnx.Module) -> tuple[Weights, Weights]:
    return modules.get_weights(model, nnx.Param), modules.get_weights(model, nnx.Not(nnx.Param))


def count_pieces(shape: tuple[int, ...], mesh: Mesh) -> int:
    """Returns into how many equal parts a batch of this shape is split for the attack. Only a CPU splits it."""
    if not devices.is_cpu(mesh):
        return 1
    per_device = shape[0] // mesh.size
    most = max(per_device // max(CPU_PIECE_PIXELS // (shape[1] * shape[2]), CPU_LEAST_PIECE_IMAGES), 1)
    return max(pieces for pieces in range(1, most + 1) if per_device % pieces == 0)
