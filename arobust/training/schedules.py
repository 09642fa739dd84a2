"""The optimizer, and what changes with the step: the learning rate, the average and the attack's strength."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from arobust.attacks.projected_gradient import Pgd, TradesPgd
from arobust.attacks.threats import THREATS
from arobust.training.settings import TrainingPlan


def learning_rate(plan: TrainingPlan) -> optax.Schedule:
    """A linear rise whose last step is at the peak, then a cosine to the final rate."""
    peak = plan.optimizer.learning_rate
    warmup = max(round(plan.optimizer.warmup_fraction * plan.total_steps), 1)
    return optax.warmup_cosine_decay_schedule(
        init_value=peak / warmup,
        peak_value=peak,
        warmup_steps=warmup - 1,
        decay_steps=max(plan.total_steps, warmup),
        end_value=min(plan.optimizer.final_learning_rate, peak),
    )


def optimizer(plan: TrainingPlan) -> optax.GradientTransformation:
    """Weight decay acts on every parameter, as in the paper's code. With SGD it is PyTorch's L2 penalty."""
    settings, rate = plan.optimizer, learning_rate(plan)
    if settings.name == "adamw":
        update = optax.adamw(rate, b1=settings.momentum, weight_decay=settings.weight_decay)
    elif settings.name == "muon":
        decay: dict[str, Any] = dict.fromkeys(("weight_decay", "adam_weight_decay"), settings.weight_decay)
        # At this size of update, AdamW's learning rates and decays carry over (Liu et al., 2025).
        update = optax.contrib.muon(
            rate, beta=settings.momentum, muon_weight_dimension_numbers=_hidden_matrices, consistent_rms=0.2, **decay
        )
    else:
        update = optax.chain(optax.add_decayed_weights(settings.weight_decay), optax.sgd(rate, settings.momentum))
    clip = optax.identity() if settings.clip_norm is None else optax.clip_by_global_norm(settings.clip_norm)
    return optax.chain(clip, update)


def _hidden_matrices(params: dict[str, Any]) -> dict[str, Any]:
    """Muon orthogonalises the update of each kernel but the head's. The other parameters get AdamW."""

    def axes(name: str, value: Any) -> Any:
        if not name.endswith("kernel") or "head" in name.split(".") or getattr(value, "ndim", 0) < 2:
            return None
        return optax.contrib.MuonDimensionNumbers(tuple(range(value.ndim - 1)), value.ndim - 1)

    return {name: axes(name, value) for name, value in params.items()}


def update_average(plan: TrainingPlan, step: jax.Array, average: Any, weights: Any) -> Any:
    """An exponential moving average. Its decay starts low, so that the initial weights are soon forgotten."""
    decay = jnp.minimum(plan.train.average_decay, (1 + step) / (10 + step))
    return jax.tree.map(
        lambda old, new: decay * old + (1 - decay) * new if jnp.issubdtype(new.dtype, jnp.floating) else new,
        average,
        weights,
    )


def attack_at(plan: TrainingPlan, step: jax.Array) -> Pgd:
    """The training attack at a traced step.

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
