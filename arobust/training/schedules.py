"""Schedules the learning rate, the momentum and the decay of the weight average."""

import jax
import jax.numpy as jnp
import optax

from arobust.adapters.modules import Weights
from arobust.training.plan import TrainingPlan

_ONE_CYCLE_START = 1 / 25  # as a share of the peak, which is PyTorch's default


def learning_rate(plan: TrainingPlan) -> optax.Schedule:
    """Returns the rate as a function of the step, counted from 0."""
    settings, warmup = plan.optimizer, _warm_up_steps(plan)
    peak, final = settings.learning_rate, min(settings.final_learning_rate, settings.learning_rate)
    if settings.is_cyclic:
        return _cycle(plan, 0 if settings.schedule == "triangle" else _ONE_CYCLE_START * peak, peak, final)
    # The other two start with a linear warm-up whose last step is at the peak.
    if settings.schedule == "cosine":
        return optax.warmup_cosine_decay_schedule(peak / warmup, peak, warmup - 1, max(plan.total_steps, warmup), final)
    drops = [round(fraction * plan.total_steps) for fraction in settings.drops]  # In a short run, they may coincide.
    level = optax.piecewise_constant_schedule(peak, {step: 0.1 ** drops.count(step) for step in drops})
    return lambda step: jnp.minimum((step + 1) / warmup, 1) * level(step)


def _warm_up_steps(plan: TrainingPlan) -> int:
    return max(round(plan.optimizer.warmup_fraction * plan.total_steps), 1)


def _cycle(plan: TrainingPlan, start: float, peak: float, end: float) -> optax.Schedule:
    """Goes from `start` to `peak` over the warm-up, and on to `end`: along straight lines, or two half cosines."""
    is_straight, top, last = plan.optimizer.schedule == "triangle", _warm_up_steps(plan), plan.total_steps
    if not is_straight:  # PyTorch's OneCycleLR reaches its peak and its end a step earlier than its CyclicLR.
        top, last = top - 1, last - 1

    def ramp(first: float, final: float, steps: int) -> optax.Schedule:
        # Optax's piecewise_interpolate_schedule multiplies its way from value to value, so it cannot start at 0.
        share = optax.linear_schedule(1, 0, steps) if is_straight else optax.cosine_decay_schedule(1, steps)
        return lambda step: final + (first - final) * share(step)

    return optax.join_schedules([ramp(start, peak, max(top, 1)), ramp(peak, end, max(last - top, 1))], [top])


def momentum(plan: TrainingPlan) -> optax.Schedule | None:
    """Returns the momentum as a function of the step, or None if it is constant."""
    settings = plan.optimizer
    if settings.peak_momentum is None or not settings.is_cyclic:
        return None
    return _cycle(plan, settings.momentum, settings.peak_momentum, settings.momentum)


def update_average(plan: TrainingPlan, step: jax.Array, average: Weights, weights: Weights) -> Weights:
    """Moves the exponential average towards `weights`. Its decay starts low, so it soon forgets the initial weights."""
    share = 1 - jnp.minimum(plan.train.average_decay, (1 + step) / (10 + step))
    floats = [name for name, value in weights.items() if jnp.issubdtype(value.dtype, jnp.floating)]
    return weights | {name: optax.incremental_update(weights[name], average[name], share) for name in floats}
