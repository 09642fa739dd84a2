"""Builds the optimizer that a config names."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

from arobust.adapters.modules import Weights, is_matrix, is_norm_or_bias, output_axis
from arobust.errors import UserError, unknown
from arobust.runtime import failures, user_code
from arobust.training import schedules
from arobust.training.plan import TrainingPlan

OPTIMIZERS = ("adamw", "sgd", "muon")


def check_name(name: str) -> None:
    """Raises unless `name` is one of ours or has the form of a user's own. It imports nothing."""
    if name not in OPTIMIZERS and not user_code.is_import_path(name):
        listing = (
            f"Choose from: {', '.join(OPTIMIZERS)}, or give a function as package.module:name, such as optax:lion."
        )
        raise unknown("optimizer.name", name, OPTIMIZERS, listing=listing)


def build_optimizer(plan: TrainingPlan) -> optax.GradientTransformationExtraArgs:
    """Returns gradient clipping, if it is asked for, followed by the update rule."""
    settings, cycled = plan.optimizer, schedules.momentum(plan)
    if user_code.is_import_path(settings.name) and plan.total_steps:
        update = _with_plain_state(_users_rule(plan))
    elif cycled is None:
        update = _update_rule(plan, settings.momentum)
    else:
        update = optax.inject_hyperparams(lambda momentum: _update_rule(plan, momentum))(momentum=cycled)
    clip = optax.identity() if settings.clip_norm is None else optax.clip_by_global_norm(settings.clip_norm)
    return optax.chain(clip, update)


def subject_to_decay(plan: TrainingPlan, params: Weights) -> Weights:
    """Returns the parameters to give the optimizer, which reads them only for weight decay. Those exempt are zero.

    Optax's `mask=` cannot do this: its Muon has none for the parameters that it leaves to AdamW.
    """
    if plan.optimizer.decay_norms_and_biases or user_code.is_import_path(plan.optimizer.name):
        return params
    return {name: jnp.zeros_like(value) if is_norm_or_bias(name, value) else value for name, value in params.items()}


def _users_rule(plan: TrainingPlan) -> optax.GradientTransformationExtraArgs:
    name = plan.optimizer.name
    make, advice = user_code.import_named(name, "optimizer"), "It takes `learning_rate`, a function of the step"
    try:
        rule = make(learning_rate=schedules.learning_rate(plan))
    except TypeError as error:
        raise UserError(f"The optimizer {name} failed: {failures.first_line(error)}\n{advice}.") from error
    if not isinstance(rule, optax.GradientTransformation):
        raise UserError(f"{name} returns a {type(rule).__name__}.\n{advice}, and returns an Optax transformation.")
    return optax.with_extra_args_support(rule)


def _with_plain_state(rule: optax.GradientTransformationExtraArgs) -> optax.GradientTransformation:
    """Keeps a rule's state as a list of plain arrays, which a checkpoint can hold: a random key as its bits."""

    def is_key(leaf: Any) -> bool:
        return jnp.issubdtype(jnp.result_type(leaf), jax.dtypes.prng_key)

    def plain(state: Any) -> list[jax.Array]:
        arrays = (jax.random.key_data(leaf) if is_key(leaf) else jnp.asarray(leaf) for leaf in jax.tree.leaves(state))
        return [array.astype(array.dtype) for array in arrays]  # A weak type would not survive a checkpoint.

    def update(gradients: Any, state: Any, params: Any = None, **more: Any) -> tuple[Any, Any]:
        likes, structure = jax.tree.flatten(jax.eval_shape(rule.init, params))
        leaves = [jax.random.wrap_key_data(x) if is_key(like) else x for x, like in zip(state, likes, strict=True)]
        updates, new = rule.update(gradients, jax.tree.unflatten(structure, leaves), params, **more)
        return updates, plain(new)

    return optax.GradientTransformationExtraArgs(lambda params: plain(rule.init(params)), update)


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
