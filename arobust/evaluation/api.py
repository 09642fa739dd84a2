"""Provides `evaluate`, which attacks a model on labelled images and returns a verdict for each."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from arobust.attacks.threats import ThreatModel, threat_model
from arobust.errors import UserError
from arobust.evaluation import diagnostics, suites
from arobust.evaluation.engine.ledger import Ledger, Storage
from arobust.evaluation.engine.stages import Column, refuse_repeats
from arobust.evaluation.evaluator import Evaluator
from arobust.evaluation.results import AdversarialImages, Evaluation
from arobust.runtime import modules


def evaluate(
    model: modules.Classifier,
    images: Any,
    labels: Any,
    *,
    eps: Mapping[str, float | str],
    suite: str = "autoattack",
    batch_size: int | None = None,
    seed: int = 0,
) -> Evaluation:
    """Measures a model's accuracy on clean images and under attack, on all local devices.

    Args:
        model: An NNX module, or any JAX function from images to logits. Any normalisation goes inside it. A module is
            run in evaluation mode and float32, and is left unchanged.
        images: Floats in [0, 1], of shape (examples, height, width, channels).
        labels: One integer class for each image, of shape (examples,) or (examples, 1).
        eps: The radius for each norm to attack in, in pixel units, such as `{"linf": 8 / 255, "l2": 0.5, "l1": 12}`.
        suite: The attacks to run. "autoattack" is the standard for publishing, and "fast" aims at the same verdicts
            for far less work. "pgd" runs PGD alone, which gives only an upper bound on robust accuracy. "paper"
            reproduces the paper's tables, whose L2 and L1 figures are such upper bounds too.
        batch_size: How many images go through the model at once. None chooses by the device and the image size.
        seed: The seed of the attacks' randomness. Verdicts depend on it, and not on `batch_size` or the devices.

    Returns:
        An `Evaluation`, with a column `<attack>_<norm>` for each attack and norm. Read its `warnings` before you
        trust its figures.

    Raises:
        UserError: If an argument has the wrong shape, type or range.

    >>> def model(images):
    ...     brightness = images.mean(axis=(1, 2, 3))
    ...     return (brightness[:, None] - 0.5) * np.array([1, -1])
    >>> images = np.stack([np.full((8, 8, 3), level) for level in (0.52, 0.9)])
    >>> evaluate(model, images, np.array([0, 0]), eps={"linf": 8 / 255}, suite="pgd").accuracy
    {'clean': 1.0, 'pgd_linf': 0.5, 'worst_case': 0.5}
    """
    chosen, threats = suites.find(suite), threat_models(eps)
    evaluator = Evaluator.start(model, images, labels, batch_size=batch_size, seed=seed)
    return run_columns(evaluator, chosen.columns_for(threats, evaluator.classes))


def threat_models(eps: Mapping[str, float | str]) -> list[ThreatModel]:
    """Returns a threat model for each norm and radius in `eps`, or raises if one is not valid."""
    if not isinstance(eps, Mapping):
        raise UserError(f"eps maps norms to radii, as in {{'linf': 8 / 255}}. It is {eps!r}.")
    return [threat_model(norm, radius, called=f"eps[{norm!r}]") for norm, radius in eps.items()]


def run_columns(
    evaluator: Evaluator, columns: Sequence[Column], storage: Callable[[Column], Storage | None] = lambda column: None
) -> Evaluation:
    """Runs each column, and gathers the verdicts and warnings. `storage` says where a column saves its progress."""
    refuse_repeats([column.name for column in columns], "columns")
    ledgers: dict[str, Ledger] = {}
    warnings, passes = list(evaluator.warnings), np.array([evaluator.driver.predictions, 0])
    if not columns:
        warnings.append(diagnostics.NO_ATTACK)
    for column in columns:
        ledger = ledgers[column.name] = evaluator.attack(column, storage(column))
        warnings += diagnostics.of_column(column, ledger, collapsed=evaluator.collapsed)
        passes += ledger.passes
    return Evaluation(
        correct={"clean": evaluator.clean.correct, **{name: ledger.unbroken for name, ledger in ledgers.items()}},
        adversarial=AdversarialImages(
            evaluator.driver.images, {name: ledger.store for name, ledger in ledgers.items()}
        ),
        warnings=warnings,
        forward_passes=int(passes[0]),
        backward_passes=int(passes[1]),
    )
