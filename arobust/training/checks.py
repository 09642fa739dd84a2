"""Checks a config against its objective, and a user's objective against the network, before any long work starts."""

import inspect
import logging
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh

from arobust.attacks.threats import threat_model
from arobust.config.schema import Settings
from arobust.errors import UserError
from arobust.runtime import failures, user_code
from arobust.training import objectives, step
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


def try_own_objective(model: nnx.Module, plan: TrainingPlan, mesh: Mesh) -> None:
    """Traces a step without running it, if the objective is a user's own, and raises a short message if that fails."""
    if not plan.total_steps or not user_code.is_import_path(plan.train.method):
        return
    _ = plan.objective  # Built outside the traces, or the arrays that its constructor makes would be tracers.
    size, side = plan.train.batch_size, plan.image_size
    batch = jax.ShapeDtypeStruct((size, side, side, 3), jnp.uint8), jax.ShapeDtypeStruct((size,), jnp.int32)
    try:
        step.compile_step(model, plan, mesh).trace(jax.eval_shape(lambda: step.first_state(model, plan)), *batch)
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f"The objective {plan.train.method} failed with {type(error).__name__}: {failures.first_line(error)}\n"
            "Its methods are compiled, so use JAX's functions in them. --verbosity=1 shows where it failed."
        ) from error
