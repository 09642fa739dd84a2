"""A suite says which attacks an evaluation runs, and with which budgets.

A suite's name fixes its algorithm, except that `fast` may grow stronger. To add one, write a file here with a function
`columns(threat, classes)`, as `pgd.py` does, and give it a line in `SUITES`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from arobust.attacks.threats import ThreatModel
from arobust.errors import unknown
from arobust.evaluation.engine.stages import Column
from arobust.evaluation.suites import autoattack, fast, own_attack, paper, pgd, rand
from arobust.runtime import user_code


class Suite(NamedTuple):
    """A suite turns a threat model into the columns to run."""

    name: str  # its value of `eval.suite`
    # Returns the columns for one threat model, given the model's number of classes.
    columns: Callable[[ThreatModel, int], list[Column]]
    # Rises whenever the algorithm changes. Results record it. A user's attack has none of its own.
    revision: int | None = 1
    randomised: bool = False  # whether it is for models whose answers are random

    def columns_for(self, threats: Sequence[ThreatModel], classes: int) -> list[Column]:
        """Returns the columns of every threat model, in order."""
        return [column for threat in threats for column in self.columns(threat, classes)]

    def revision_for(self, columns: Sequence[Column], image_shape: tuple[int, ...], classes: int) -> int:
        """Returns the revision to record. A user's attack is traced and checked, and gets a checksum for one."""
        return own_attack.revision(columns, image_shape, classes) if self.revision is None else self.revision


SUITES = {
    "pgd": Suite("pgd", pgd.columns),
    "paper": Suite("paper", paper.columns),
    "paper_pgd": Suite("paper_pgd", paper.pgd_columns),
    "autoattack": Suite("autoattack", autoattack.columns),
    "fast": Suite("fast", fast.columns, fast.REVISION),
    "rand": Suite("rand", rand.columns, randomised=True),
}


def is_randomised(name: str) -> bool:
    """Returns whether the suite of this name is for randomised models. It imports no user's attack."""
    return name in SUITES and SUITES[name].randomised


def find(suite: str | own_attack.AttackMaker) -> Suite:
    """Returns a suite by its name, or makes one of a user's attack, given as itself or as "package.module:name"."""
    if isinstance(suite, str) and user_code.is_import_path(suite):
        return Suite(suite, functools.partial(own_attack.columns, user_code.import_named(suite, "attack")), None)
    if callable(suite):
        return Suite(own_attack.suite_name(suite), functools.partial(own_attack.columns, suite), None)
    if not isinstance(suite, str) or suite not in SUITES:
        listing = f"Choose from: {', '.join(SUITES)}, or your own subclass of arobust.attacks.Attack."
        raise unknown("suite", suite, SUITES, listing=listing)
    return SUITES[suite]
