"""Takes the gradient of a step's batch: it calls the objective on each accumulation step, and sums what they give."""

import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import Mesh

from arobust.adapters import modules
from arobust.adapters.microbatches import count_microbatches, deal
from arobust.adapters.modules import Weights
from arobust.attacks.base import Trial
from arobust.attacks.pytrees import shapes_and_dtypes
from arobust.errors import UserError
from arobust.kernels.loops import for_attack
from arobust.runs import log_terms
from arobust.training import freezing, soft_labels
from arobust.training.attacker import Attacker, WarmUp
from arobust.training.objectives.base import Batch, Network
from arobust.training.plan import TrainingPlan

Metrics = dict[str, jax.Array]


class Found(NamedTuple):
    """The result of one pass: mean gradients, new buffers, the objective's new state, metrics and attacked images."""

    gradients: Weights
    buffers: Weights
    objective: Any
    metrics: Metrics
    attacked: Any


def split_weights(model: nnx.Module, frozen: Collection[str] = ()) -> tuple[Weights, Weights]:
    """Returns the parameters that are trained, and all other weights, which count as buffers."""
    params = {name: value for name, value in modules.get_weights(model, nnx.Param).items() if name not in frozen}
    return params, {name: value for name, value in modules.get_weights(model).items() if name not in params}


@dataclass(frozen=True)
class GradientTaker:
    """Holds one step's batch as `trials`, and takes its gradient at any weights. `model` gives only the structure."""

    model: nnx.Module
    plan: TrainingPlan
    mesh: Mesh
    step: jax.Array
    trials: Trial
    keys: tuple[jax.Array, jax.Array]  # for dropout, and for the objective

    @property
    def epoch(self) -> jax.Array:
        return self.step / self.plan.steps_per_epoch

    @functools.cached_property
    def frozen(self) -> frozenset[str]:
        return freezing.frozen_names(self.model, self.plan.train.freeze)

    def take(self, params: Weights, buffers: Weights, state: Any, earlier: Found | None = None) -> Found:
        """Attacks the batch and differentiates the loss. With `earlier`, its attacked images are used again."""
        parts, attacked = self.plan.train.accumulation_steps, earlier.attacked if earlier else None
        if parts == 1:
            return self._of_part(params, buffers, state, self.trials, self.keys, attacked)

        def add_part(total: tuple, part: tuple[Trial, tuple, Any]) -> tuple[tuple, tuple]:
            buffers, state, gradients = total
            found = self._of_part(params, buffers, state, *part)
            gradients = optax.tree.add_scale(gradients, 1 / parts, found.gradients)
            return (found.buffers, found.objective, gradients), (found.metrics, found.attacked)

        start = buffers, state, optax.tree.zeros_like(params)
        dealt = deal(self.trials, parts), tuple(jax.random.split(key, parts) for key in self.keys), attacked
        (buffers, state, gradients), (metrics, attacked) = jax.lax.scan(add_part, start, dealt)
        return Found(gradients, buffers, state, jax.tree.map(jnp.mean, metrics), attacked)

    def _of_part(
        self, params: Weights, buffers: Weights, state: Any, trials: Trial, keys: tuple, attacked: Any
    ) -> Found:
        plan, objective, (dropout_key, objective_key) = self.plan, self.plan.objective, keys
        soft = soft_labels.smoothed(trials.target, plan.classes, plan.train.label_smoothing)
        batch = Batch(trials.image, trials.label, soft, objective_key, self.epoch, state)
        attack_key, update_key = jax.random.split(dropout_key)
        logits_shape = len(batch.labels), plan.classes
        attacker = self._attacker(params | buffers, trials, attack_key)
        if attacked is None:
            attacked = objective.attack(attacker, batch)

        def loss_at(params: Weights) -> tuple[jax.Array, tuple[Weights, jax.Array, Metrics]]:
            trained = self._network(params | buffers, update_key, training=True)
            loss, logits, terms = _checked(objective.loss(Network(trained), batch, attacked), logits_shape)
            return loss, (split_weights(trained, self.frozen)[1], logits, terms)

        (loss, (moved, logits, terms)), gradients = jax.value_and_grad(loss_at, has_aux=True)(params)
        moved |= {name: buffers[name] for name in self.frozen}
        answers = logits.argmax(-1)
        metrics = terms | {"loss": loss, "accuracy": (answers == batch.labels).mean()}
        metrics["top_class_share"] = jax.nn.one_hot(answers, plan.classes).mean(0).max()
        if objective.radii is None:
            metrics["attack_eps"] = attacker.threat.eps
        if plan.radii:
            metrics["attack_steps"] = attacker.warm_up.steps(plan.attack.steps)
        return Found(gradients, moved, _like(objective.update(batch, attacked, logits), state), metrics, attacked)

    def _network(self, weights: Weights, key: jax.Array, *, training: bool) -> nnx.Module:
        copy = modules.with_weights(modules.in_mode(self.model, training=training), weights)
        modules.reseed(copy, key)
        freezing.use_running_statistics(copy, self.frozen)
        return copy

    def _attacker(self, weights: Weights, trials: Trial, key: jax.Array) -> Attacker:
        training = self.plan.attack.mode == "train"

        def classifier(images: jax.Array) -> jax.Array:
            # A fresh copy for each call, so that the attack cannot move the running statistics.
            return modules.logits(self._network(weights, key, training=training), images, training=training)

        # In training mode batch norm ties the images together.
        microbatches = 1 if training else count_microbatches(trials.image.shape, self.mesh)
        fast = for_attack(classifier, trials.image, self.mesh)
        warm_up_steps = max(round(self.plan.attack.warmup_epochs * self.plan.steps_per_epoch), 1)
        warm_up = WarmUp(jnp.minimum(self.step + 1, warm_up_steps), warm_up_steps)
        return Attacker(fast, trials, self.plan.attack, warm_up, microbatches)


def _checked(returned: Any, logits_shape: tuple[int, int]) -> tuple[jax.Array, jax.Array, Metrics]:
    """Returns the loss, the logits and the terms to log, from what an objective's `loss` has returned."""
    parts = list(returned) if isinstance(returned, tuple | list) else [returned]
    terms = parts.pop() if len(parts) == 3 and isinstance(parts[2], Mapping) else {}
    if (shapes := [getattr(each, "shape", ()) for each in parts]) != [(), logits_shape]:
        raise UserError(
            f"An objective's `loss` must return a scalar and logits of shape {logits_shape}, not the shapes {shapes}.\n"
            'End it with something like `return loss, logits`, or `return loss, logits, {"term": term}`.'
        )
    for name, value in terms.items():
        if not (isinstance(name, str) and name.strip()) or name in log_terms.BUILT_IN:
            raise UserError(f"An objective cannot log a term as {name!r}. Choose a name that the log does not use.")
        if not jnp.isscalar(value):
            raise UserError(f"The objective's term {name!r} must be a single number. Log its mean, for instance.")
    return parts[0], parts[1], {name: jnp.float32(value) for name, value in terms.items()}


def _like(new: Any, old: Any) -> Any:
    before, after = shapes_and_dtypes(old), shapes_and_dtypes(new)
    if before != after:
        raise UserError(
            f"An objective's `update` must keep the state's shapes and dtypes. It turns {before} into {after}."
        )
    return new
