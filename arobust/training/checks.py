"""Checks a config against its objective, and a user's objective against the network, before any long work starts."""

import inspect
import logging
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh

from arobust.adapters import modules
from arobust.attacks.threats import threat_model
from arobust.config.schema import Settings
from arobust.errors import UserError
from arobust.runtime import failures, user_code
from arobust.training import freezing, objectives, step
from arobust.training.plan import TrainingPlan

logger = logging.getLogger(__name__)


def review_settings(settings: Settings) -> dict[str, str]:
    """Builds the objective, and returns the config keys that have no effect with it, each with the reason.

    It raises for a bad option, and warns if the attack's steps cannot reach its radius.
    """
    train, attack = settings.train, settings.attack
    if not train.epochs:
        return {}
    objective = objectives.build(train, settings.data.image_size)
    _check_radii(objective.radii, train.method)
    reasons = objective._unused_keys(attack)
    if "trades_beta" not in inspect.signature(objectives.find(train.method)).parameters:
        reasons["train.trades_beta"] = f"train.method is {train.method}"
    if not objective.radii and train.monitor_every_epochs:  # The monitor attacks at this radius.
        reasons = {key: why for key, why in reasons.items() if key not in ("attack.norm", "attack.eps")}
    reach = attack.steps * attack.relative_step_size
    if reach < 1 - 1e-9 and "attack.relative_step_size" not in reasons:
        logger.warning(
            "%d attack steps of %g x eps cover only %.0f%% of the radius, so they cannot reach it. "
            "Set attack.relative_step_size to about %.2g.",
            *(attack.steps, attack.relative_step_size, 100 * reach, 1.5 / attack.steps),
        )
    return reasons


def _check_radii(radii: object, method: str) -> None:
    if not isinstance(radii, Mapping | None):
        raise UserError(f"The `radii` of {method} must map norms to radii, as in {{'l2': 0.5}}. It is {radii!r}.")
    for norm, eps in (radii or {}).items():
        threat_model(norm, eps, called=f"radii[{norm!r}] of {method}")


def try_own_code(model: nnx.Module, plan: TrainingPlan, mesh: Mesh) -> None:
    """Checks `train.freeze`. With a user's objective or optimizer it traces a step, and explains any failure."""
    if not plan.total_steps:
        return
    freezing.frozen_names(model, plan.train.freeze)
    named = {"objective": plan.train.method, "optimizer": plan.optimizer.name}
    if not (own := [f"{what} {name}" for what, name in named.items() if user_code.is_import_path(name)]):
        return
    _ = plan.objective  # Built outside the traces, or the arrays that its constructor makes would be tracers.
    size, side = plan.train.batch_size, plan.image_size
    batch = jax.ShapeDtypeStruct((size, side, side, 3), jnp.uint8), jax.ShapeDtypeStruct((size,), jnp.int32)
    try:
        _refuse_parameters(plan)
        step.compile_step(model, plan, mesh).trace(jax.eval_shape(lambda: step.first_state(model, plan)), *batch)
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f"The {' or the '.join(own)} failed with {type(error).__name__}: {failures.first_line(error)}\n"
            "Its methods are compiled, so use JAX's functions in them. --verbosity=1 shows where it failed."
        ) from error


def _refuse_parameters(plan: TrainingPlan) -> None:
    """Raises for a parameter on the objective, which no optimizer would see. A teacher's are meant to stay fixed."""
    objective = plan.objective
    for name, value in [*inspect.getmembers_static(objective), ("init()", objective.init())]:
        for leaf in jax.tree.leaves(value, is_leaf=lambda leaf: isinstance(leaf, nnx.Variable | nnx.Module)):
            has_parameters = isinstance(leaf, nnx.Module) and modules.count_parameters(leaf)
            if isinstance(leaf, nnx.Param) or (has_parameters and not _is_teacher(leaf, plan)):
                raise UserError(
                    f"`{name}` of the objective {plan.train.method} has parameters, which would never be trained.\n"
                    "Put them in the network, and reach them in `loss` through `network.module`. If they are meant to "
                    "stay fixed, keep a plain array, or a function that calls the module."
                )


def _is_teacher(module: Any, plan: TrainingPlan) -> bool:
    """Tells whether a module is a whole classifier of the run's images."""
    images = jax.ShapeDtypeStruct((2, plan.image_size, plan.image_size, 3), jnp.float32)
    try:
        return jax.eval_shape(modules.as_classifier(module), images).shape == (2, plan.classes)
    except Exception:  # A module that takes something else may fail in any way.
        return False
