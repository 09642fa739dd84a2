"""Builds the optimizer that a config names."""

from functools import partial
from typing import Any

import jax.numpy as jnp
import optax

from arobust.adapters.modules import Weights, is_matrix, is_norm_or_bias, output_axis
from arobust.training import schedules
from arobust.training.plan import TrainingPlan


def build_optimizer(plan: TrainingPlan) -> optax.GradientTransformation:
    """Returns gradient clipping, if it is asked for, followed by the update rule."""
    settings, cycled = plan.optimizer, schedules.momentum(plan)
    if cycled is None:
        update = _update_rule(plan, settings.momentum)
    else:
        update = optax.inject_hyperparams(lambda momentum: _update_rule(plan, momentum))(momentum=cycled)
    clip = optax.identity() if settings.clip_norm is None else optax.clip_by_global_norm(settings.clip_norm)
    return optax.chain(clip, update)


def subject_to_decay(plan: TrainingPlan, params: Weights) -> Weights:
    """Returns the parameters to give the optimizer, which reads them only for weight decay. Those exempt are zero.

    Optax's `mask=` cannot do this: its Muon has none for the parameters that it leaves to AdamW.
    """
    if plan.optimizer.decay_norms_and_biases:
        return params
    return {name: jnp.zeros_like(value) if is_norm_or_bias(name, value) else value for name, value in params.items()}


def _update_rule(plan: TrainingPlan, momentum: Any) -> optax.GradientTransformation:
    settings, rate = plan.optimizer, schedules.learning_rate(plan)
    if settings.name == "adamw":
        return optax.adamw(rate, b1=momentum, weight_decay=settings.weight_decay, nesterov=settings.nesterov)
    if settings.name == "muon":
        decay: dict[str, Any] = dict.fromkeys(("weight_decay", "adam_weight_decay"), settings.weight_decay)
        # At this size of update, AdamW's learning rates and decays carry over (Liu et al., 2025).
        return optax.contrib.muon(
            rate,
            beta=momentum,
            muon_weight_dimension_numbers=partial(_hidden_matrices, plan),
            consistent_rms=0.2,
            **decay,
        )
    # The decay is added to the gradient, as in PyTorch.
    return optax.chain(optax.add_decayed_weights(settings.weight_decay), optax.sgd(rate, momentum, settings.nesterov))


def _hidden_matrices(plan: TrainingPlan, params: dict[str, Any]) -> dict[str, Any]:
    """Tells Muon which updates to orthogonalise: those of all matrices but the head's. The rest get AdamW."""

    def axes(name: str, value: Any) -> Any:
        is_left_out = "head" in name.split(".") or (plan.is_from_format_1 and not name.endswith("kernel"))
        if is_left_out or not is_matrix(name, value):
            return None
        outputs = output_axis(name, value)
        return optax.contrib.MuonDimensionNumbers(tuple(sorted({*range(value.ndim)} - {outputs})), outputs)

    return {name: axes(name, value) for name, value in params.items()}
