"""The optimizer, and what changes with the step: the learning rate and the attack's strength."""

import jax
import jax.numpy as jnp
import optax

from arobust.attacks.projected import Pgd, TradesPgd
from arobust.attacks.threats import THREATS
from arobust.training.settings import Plan


def learning_rate(plan: Plan) -> optax.Schedule:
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


def optimizer(plan: Plan) -> optax.GradientTransformation:
    """Weight decay acts on every parameter, as in the paper's code. With SGD it is PyTorch's L2 penalty."""
    settings, rate = plan.optimizer, learning_rate(plan)
    if settings.name == "adamw":
        update = optax.adamw(rate, b1=settings.momentum, weight_decay=settings.weight_decay)
    else:
        update = optax.chain(optax.add_decayed_weights(settings.weight_decay), optax.sgd(rate, settings.momentum))
    clip = optax.identity() if settings.clip_norm is None else optax.clip_by_global_norm(settings.clip_norm)
    return optax.chain(clip, update)


def attack_at(plan: Plan, step: jax.Array) -> Pgd:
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
