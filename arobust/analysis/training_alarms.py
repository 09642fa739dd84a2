"""Finds in a training log the two ways in which adversarial training fails while its loss looks well."""

from collections.abc import Mapping, Sequence

from arobust.config.schema import Settings

Record = Mapping[str, float]

_LEAST_GAP = 0.3  # between the accuracies under the training attack and under PGD-20
_LEAST_FALL = 0.2  # from the best accuracy under PGD-20 so far (Wong et al., 2020)
_LEAST_IMAGES = 32  # with fewer, chance makes such gaps
_COLLAPSED_SHARE = 0.95
_LEAST_BATCH = 8


def at_step(log: Sequence[Record], step: int, settings: Settings) -> dict[str, str]:
    """Returns {kind: message} for the alarms that are active at `step`, judged by the latest measurement up to it."""
    epochs = [record for record in log if record["step"] <= step and record["epoch"] % 1 == 0]
    # An attack that is still warming up is meant to be weak.
    attacked = [
        each for each in epochs if "attack_steps" in each and each["epoch"] >= settings.attack.warmup_epochs + 1
    ]
    # Ordinary overfitting also lowers the accuracy on held-out images, so there it must be nearer to zero.
    overfitting = _overfitting(attacked, "validation", settings.data.validation_examples, 1 / 20)
    overfitting = overfitting or _overfitting(attacked, "train", settings.train.monitor_examples, 1 / 3)
    found = {"overfitting": overfitting, "collapse": _collapse(epochs, settings)}
    return {kind: text for kind, text in found.items() if text}


def _overfitting(epochs: list[Record], split: str, images: int, least_share: float) -> str | None:
    """Warns if PGD-20 accuracy has fallen, or is under `least_share` of the accuracy under the training attack."""
    name = f"{split}_robust_accuracy"
    if images < _LEAST_IMAGES or not (measured := [each for each in epochs if name in each]):
        return None
    own, robust = measured[-1]["accuracy"], measured[-1][name]
    has_fallen = max(each[name] for each in measured) - robust > _LEAST_FALL
    if own - robust <= _LEAST_GAP or not (has_fallen or robust < least_share * own):
        return None
    return (
        f"Catastrophic overfitting: at epoch {measured[-1]['epoch']:g} the network withstands its training attack on "
        f"{own:.0%} of the images, and PGD-20 on only {robust:.0%}. Train with more attack.steps or a shorter step, "
        "or set data.validation_examples and use the best checkpoint."
    )


def _collapse(epochs: list[Record], settings: Settings) -> str | None:
    train = settings.train
    if not epochs or train.batch_size // train.accumulation_steps < _LEAST_BATCH:
        return None
    last = epochs[-1]
    has_just_begun = last["epoch"] <= train.epochs / 10
    if last.get("top_class_share", 0) < _COLLAPSED_SHARE or has_just_begun:
        return None
    return (
        f"Training has collapsed to one class: at epoch {last['epoch']:g} the network gives the same answer to "
        f"{last['top_class_share']:.0%} of a batch. Lower the radius or optimizer.learning_rate, or set "
        "attack.warmup_epochs."
    )
