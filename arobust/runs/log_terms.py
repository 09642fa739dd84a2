"""Tells the figures that arobust puts in the training log from the terms that an objective adds."""

from collections.abc import Iterable, Mapping

BUILT_IN = frozenset(
    {
        *("format_version", "step", "epoch", "loss", "accuracy", "top_class_share", "gradient_norm", "learning_rate"),
        *("attack_eps", "attack_steps", "input_wait_share"),
        *(f"{split}_{kind}_accuracy" for split in ("train", "validation", "test") for kind in ("clean", "robust")),
    }
)


def of_objective(log: Iterable[Mapping[str, float]]) -> list[str]:
    """Returns the names of the objective's own terms in these records."""
    return sorted({name for record in log for name in record} - BUILT_IN)
