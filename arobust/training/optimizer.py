"""Builds the optimizer that a config names."""

from typing import Any

import optax

from arobust.training.plan import TrainingPlan
from arobust.training.schedules import learning_rate


def build_optimizer(plan: TrainingPlan) -> optax.GradientTransformation:
    """Returns gradient clipping, if it is asked for, followed by the update rule.

    Weight decay acts on every parameter, as in the paper's code. With SGD it is added to the gradient, as in PyTorch.
    """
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
    """Tells Muon which updates to orthogonalise: those of all kernels but the head's. The rest get AdamW."""

    def axes(name: str, value: Any) -> Any:
        if not name.endswith("kernel") or "head" in name.split(".") or getattr(value, "ndim", 0) < 2:
            return None
        return optax.contrib.MuonDimensionNumbers(tuple(range(value.ndim - 1)), value.ndim - 1)

    return {name: axes(name, value) for name, value in params.items()}
