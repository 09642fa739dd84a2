"""A suite says which attacks an evaluation runs, and with which budgets.

A suite's name fixes its algorithm, except that `fast` may grow stronger. To add one, write a file here with a function
`columns(threat, classes)`, as `pgd.py` does, and give it a line in `SUITES`.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from arobust.attacks.threats import ThreatModel
from arobust.errors import unknown
from arobust.evaluation.engine.stages import Column
from arobust.evaluation.suites import autoattack, fast, paper, pgd


class Suite(NamedTuple):
    """A suite turns a threat model into the columns to run.

    Attributes:
        columns: Returns the columns for one threat model, given the model's number of classes.
        revision: Rises whenever the algorithm changes. Results record it.
    """

    columns: Callable[[ThreatModel, int], list[Column]]
    revision: int = 1

    def columns_for(self, threats: Sequence[ThreatModel], classes: int) -> list[Column]:
        """Returns the columns of every threat model, in order."""
        return [column for threat in threats for column in self.columns(threat, classes)]


SUITES = {
    "pgd": Suite(pgd.columns),
    "paper": Suite(paper.columns),
    "autoattack": Suite(autoattack.columns),
    "fast": Suite(fast.columns, fast.REVISION),
}


def find(name: str) -> Suite:
    """Returns the suite of that name, or raises a `UserError` that lists the names."""
    if name not in SUITES:
        raise unknown("suite", name, SUITES)
    return SUITES[name]
