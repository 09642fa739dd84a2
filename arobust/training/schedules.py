"""What changes as training goes on: the learning rate, the momentum, the weight average and the attack's strength."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from arobust.training.attacker import WarmUp
from arobust.training.plan import TrainingPlan

_DROP = 0.1
_ONE_CYCLE_START = 1 / 25  # as a share of the peak, which is PyTorch's default


def learning_rate(plan: TrainingPlan) -> optax.Schedule:
    """Returns the rate as a function of the step, counted from 0."""
    return _SCHEDULES[plan.optimizer.schedule](plan)


def _warm_up_steps(plan: TrainingPlan) -> int:
    return max(round(plan.optimizer.warmup_fraction * plan.total_steps), 1)


def _final_rate(plan: TrainingPlan) -> float:
    return min(plan.optimizer.final_learning_rate, plan.optimizer.learning_rate)


def _cosine(plan: TrainingPlan) -> optax.Schedule:
    """A linear warm-up whose last step is at the peak, then a cosine to the final rate."""
    peak, warmup = plan.optimizer.learning_rate, _warm_up_steps(plan)
    return optax.warmup_cosine_decay_schedule(
        init_value=peak / warmup,
        peak_value=peak,
        warmup_steps=warmup - 1,
        decay_steps=max(plan.total_steps, warmup),
        end_value=_final_rate(plan),
    )


def _step(plan: TrainingPlan) -> optax.Schedule:
    """The same warm-up, then the peak, which falls tenfold at each of `optimizer.drops`."""
    drops = [round(fraction * plan.total_steps) for fraction in plan.optimizer.drops]

    def rate(step: Any) -> jax.Array:
        warmth = jnp.minimum((step + 1) / _warm_up_steps(plan), 1)
        return plan.optimizer.learning_rate * warmth * _DROP ** (step >= jnp.array(drops, int)).sum()

    return rate


def _cycle(plan: TrainingPlan, start: float, peak: float, end: float) -> optax.Schedule:
    """Goes from `start` to `peak` over the warm-up, and on to `end`: along straight lines, or two half cosines."""
    is_straight, top, last = plan.optimizer.schedule == "triangle", _warm_up_steps(plan), plan.total_steps
    if not is_straight:  # PyTorch's OneCycleLR reaches its peak and its end a step earlier than its CyclicLR.
        top, last = top - 1, last - 1

    def value(step: Any) -> jax.Array:
        is_rising = step < top
        height = jnp.clip(jnp.where(is_rising, step / max(top, 1), 1 - (step - top) / max(last - top, 1)), 0, 1)
        height = height if is_straight else (1 - jnp.cos(jnp.pi * height)) / 2
        return (1 - height) * jnp.where(is_rising, start, end) + height * peak

    return value


def _triangle(plan: TrainingPlan) -> optax.Schedule:
    return _cycle(plan, 0, plan.optimizer.learning_rate, _final_rate(plan))


def _one_cycle(plan: TrainingPlan) -> optax.Schedule:
    peak = plan.optimizer.learning_rate
    return _cycle(plan, _ONE_CYCLE_START * peak, peak, _final_rate(plan))


_SCHEDULES: dict[str, Callable[[TrainingPlan], optax.Schedule]] = {
    "cosine": _cosine,
    "step": _step,
    "triangle": _triangle,
    "one_cycle": _one_cycle,
}


def momentum(plan: TrainingPlan) -> optax.Schedule | None:
    """Returns the momentum as a function of the step, or None if it is constant."""
    settings = plan.optimizer
    if settings.peak_momentum is None or not settings.is_cyclic:
        return None
    return _cycle(plan, settings.momentum, settings.peak_momentum, settings.momentum)


def update_average(plan: TrainingPlan, step: jax.Array, average: Any, weights: Any) -> Any:
    """Moves the exponential average towards `weights`. Its decay starts low, so it soon forgets the initial weights."""
    decay = jnp.minimum(plan.train.average_decay, (1 + step) / (10 + step))
    return jax.tree.map(
        lambda old, new: decay * old + (1 - decay) * new if jnp.issubdtype(new.dtype, jnp.floating) else new,
        average,
        weights,
    )


def warm_up(plan: TrainingPlan, step: jax.Array) -> WarmUp:
    """Returns how far the attack has warmed up at `step`, which may be traced."""
    total = max(round(plan.attack.warmup_epochs * plan.steps_per_epoch), 1)
    return WarmUp(jnp.minimum(step + 1, total), total)
