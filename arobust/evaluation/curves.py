"""Measures how robust accuracy falls as the radius grows."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from arobust.attacks.threats import Linf, ThreatModel
from arobust.evaluation import diagnostics
from arobust.evaluation.engine.progress import Storage
from arobust.evaluation.evaluator import Evaluator
from arobust.evaluation.suites import fast

MULTIPLES = (0.0, 0.25, 0.5, 0.75, 1.0, 1.5, 2.0)  # of the evaluation's radius


class Curve(NamedTuple):
    """Holds the verdicts at several radii of one norm."""

    eps: list[float]  # the radii, from 0 upwards
    correct: np.ndarray  # by (radius, example), whether the example survived
    warnings: tuple[str, ...] = ()  # reasons to doubt the curve, such as masked gradients at any of its radii


def accuracy_curve(
    evaluator: Evaluator, threat: ThreatModel, storage: Callable[[str], Storage | None] = lambda name: None
) -> Curve:
    """Runs the `fast` suite at each of `MULTIPLES` times the threat's radius.

    It starts at the largest radius. An example that survives one radius has survived all smaller ones, so the slow
    work of failing to break it is done only once. `storage` says where the column of that name saves its progress.
    """
    radii = sorted({multiple * threat.eps for multiple in MULTIPLES})
    radii = [eps for eps in radii if eps < 1 or not isinstance(threat, Linf)]
    correct = np.tile(evaluator.clean.correct, (len(radii), 1))
    survivors = np.zeros_like(evaluator.clean.correct)
    found: dict[str, np.ndarray] = {}
    for index in range(len(radii) - 1, 0, -1):
        [column] = fast.columns(type(threat)(radii[index]), evaluator.classes)
        column = dataclasses.replace(column, attack=f"curve_{fast.REVISION}_{index}")
        progress = evaluator.attack(column, storage(column.name), evaluator.clean.correct & ~survivors)
        survivors |= progress.unbroken
        correct[index] = survivors
        for name, seen in diagnostics.by_example(column, progress, collapsed=evaluator.collapsed).items():
            found[name] = seen | found.get(name, False)
    return Curve(radii, correct, tuple(diagnostics.describe(f"curve_{threat.name}", found)))
