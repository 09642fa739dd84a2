"""What changes as training goes on: the learning rate, the weight average and the attack's strength."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from arobust.attacks.projected_gradient import Pgd, TradesPgd
from arobust.attacks.threats import THREATS
from arobust.training.plan import TrainingPlan


def learning_rate(plan: TrainingPlan) -> optax.Schedule:
    """Returns the schedule: a linear warm-up whose last step is at the peak, then a cosine to the final rate."""
    peak = plan.optimizer.learning_rate
    warmup = max(round(plan.optimizer.warmup_fraction * plan.total_steps), 1)
    return optax.warmup_cosine_decay_schedule(
        init_value=peak / warmup,
        peak_value=peak,
        warmup_steps=warmup - 1,
        decay_steps=max(plan.total_steps, warmup),
        end_value=min(plan.optimizer.final_learning_rate, peak),
    )


def update_average(plan: TrainingPlan, step: jax.Array, average: Any, weights: Any) -> Any:
    """Moves the exponential average towards `weights`. Its decay starts low, so it soon forgets the initial weights."""
    decay = jnp.minimum(plan.train.average_decay, (1 + step) / (10 + step))
    return jax.tree.map(
        lambda old, new: decay * old + (1 - decay) * new if jnp.issubdtype(new.dtype, jnp.floating) else new,
        average,
        weights,
    )


def attack_at(plan: TrainingPlan, step: jax.Array) -> Pgd:
    """Returns the attack to train against at `step`, which may be traced.

    During warm-up the radius and the number of steps rise together and the step size stays, so that the steps
    always cover the same share of the radius.
    """
    settings = plan.attack
    warmup_steps = max(round(settings.warmup_epochs * plan.steps_per_epoch), 1)
    elapsed = jnp.minimum(step + 1, warmup_steps)
    steps = -(-settings.steps * elapsed // warmup_steps)
    threat = THREATS[settings.norm](settings.eps * (elapsed / warmup_steps))
    kind = TradesPgd if plan.train.method == "trades" else Pgd
    return kind(threat, steps, settings.eps * settings.relative_step_size)
