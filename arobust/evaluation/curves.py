"""Accuracy against radius."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from arobust.attacks.threats import Linf, ThreatModel
from arobust.evaluation import fast
from arobust.evaluation.examiner import Examiner
from arobust.evaluation.ledger import Storage

MULTIPLES = (0.0, 0.25, 0.5, 0.75, 1.0, 1.5, 2.0)  # of the evaluation's radius


class Curve(NamedTuple):
    eps: list[float]
    correct: np.ndarray  # (radius, example)


def accuracy_curve(
    examiner: Examiner, threat: ThreatModel, storage: Callable[[str], Storage | None] = lambda name: None
) -> Curve:
    """By the `fast` suite. What falls at one radius has fallen at all larger ones, so only survivors go on."""
    radii = sorted({multiple * threat.eps for multiple in MULTIPLES})
    radii = [eps for eps in radii if eps < 1 or not isinstance(threat, Linf)]
    rows = [examiner.clean.correct]
    for index, eps in enumerate(radii[1:], start=1):
        [column] = fast.columns(type(threat)(eps), examiner.classes)
        column = column._replace(name=f"curve_{threat.name}_{index}")
        rows.append(examiner.attack(column, storage(column.name), standing=rows[-1]).standing)
    return Curve(radii, np.stack(rows))
