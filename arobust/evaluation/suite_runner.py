"""Runs a suite's columns one after another, and gathers what they found into an `Evaluation`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from arobust.attacks.threats import THREATS, Threat, threat_model
from arobust.errors import UserError
from arobust.evaluation import diagnostics
from arobust.evaluation.engine.progress import Progress, Storage
from arobust.evaluation.engine.stages import Column, refuse_repeats
from arobust.evaluation.evaluator import Evaluator
from arobust.evaluation.results import AdversarialImages, Evaluation


def threat_models(eps: Mapping[str, float | str]) -> list[Threat]:
    """Returns the threat of each name and radius in `eps`, or raises if one is not valid."""
    if not isinstance(eps, Mapping):
        raise UserError(f"eps maps norms to radii, as in {{'linf': 8 / 255}}. It is {eps!r}.")
    return [threat_model(norm, radius, called=f"eps[{norm!r}]", among=THREATS) for norm, radius in eps.items()]


def run_columns(
    evaluator: Evaluator,
    columns: Sequence[Column],
    storage: Callable[[Column], Storage | None] = lambda column: None,
    as_given: Callable[[np.ndarray], Any] = np.asarray,
) -> Evaluation:
    """Runs each column, and gathers the verdicts and warnings.

    `storage` says where a column saves its progress, and `as_given` turns images into the form that the user passed.
    """
    refuse_repeats([column.name for column in columns], "columns")
    by_column: dict[str, Progress] = {}
    warnings, passes = list(evaluator.warnings), evaluator.clean_passes.copy()
    for column in columns:
        progress = by_column[column.name] = evaluator.attack(column, storage(column))
        warnings += diagnostics.of_column(column, progress, columns, collapsed=evaluator.collapsed)
        passes += progress.passes
    stores = {name: progress.store for name, progress in by_column.items()}
    correct = {"clean": evaluator.clean.correct} | {name: progress.unbroken for name, progress in by_column.items()}
    return Evaluation(
        correct=correct,
        adversarial=AdversarialImages(evaluator.driver.images, stores, as_given, correct),
        warnings=warnings,
        forward_passes=int(passes[0]),
        backward_passes=int(passes[1]),
        distances={
            column.threat.name: np.where(correct["clean"], by_column[column.name].distances(), 0)
            for column in columns
            if column.is_nearest
        },
        _labels=evaluator.clean.labels,
        _classes=evaluator.classes,
        _columns={column.name: evaluator.info(column) for column in columns},
        _eps={column.threat.name: column.threat.eps for column in columns},
    )
