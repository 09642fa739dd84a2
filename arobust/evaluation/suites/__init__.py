"""A suite says which attacks an evaluation runs, and with which budgets.

A suite's name fixes its algorithm, except that `fast` and `distance` may grow stronger. To add one, write a file here
with a function `columns(threat, classes)`, as `pgd.py` does, and give it a line in `SUITES`.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

from arobust.attacks.threats import NoRuleError, ParametricThreat, Threat
from arobust.errors import UserError, unknown
from arobust.evaluation.engine.stages import Column
from arobust.evaluation.suites import autoattack, distance, fast, own_attack, paper, pgd, rand
from arobust.runtime import user_code

Choice = str | own_attack.AttackMaker


class Suite(NamedTuple):
    """A suite turns a threat model into the columns to run."""

    # Returns the columns for one threat model, given the model's number of classes.
    columns: Callable[[Threat, int], list[Column]]
    # Rises whenever the algorithm changes. Results record it. A user's attack has none of its own, and so 0.
    revision: int = 1
    randomised: bool = False  # whether it is for models whose answers are random
    name: str = ""  # its value of `eval.suite`, which `find` fills in
    parts: tuple["Suite", ...] = ()  # the suites that `find` has joined

    def columns_for(self, threats: Sequence[Threat], classes: int) -> list[Column]:
        """Returns the columns of every threat, in order. It raises if a user's attack would not run at all."""
        for part in (part for part in self.parts if not part.revision):
            _successful([_attempt(part, threat, classes) for threat in threats])
        return [column for threat in threats for column in self.columns(threat, classes)]

    def revision_for(
        self, columns: Sequence[Column], image_shape: tuple[int, ...], classes: int, has_targets: bool = False
    ) -> int:
        """Returns the revision to record, or raises if a column cannot run. A user's attack adds its checksum."""
        for threat in (column.threat for column in columns if isinstance(column.threat, ParametricThreat)):
            threat.limits(image_shape)
        own = list(filter(own_attack.is_own, columns))
        return self.revision + own_attack.revision(own, image_shape, classes, has_targets)


SUITES = {
    "pgd": Suite(pgd.columns),
    "paper": Suite(paper.columns),
    "paper_pgd": Suite(paper.pgd_columns),
    "autoattack": Suite(autoattack.columns),
    "fast": Suite(fast.columns, fast.REVISION),
    "distance": Suite(distance.columns, distance.REVISION),
    **{name: Suite(functools.partial(autoattack.member_columns, name)) for name in autoattack.MEMBERS},
    "rand": Suite(rand.columns, randomised=True),
}


def is_randomised(names: str) -> bool:
    """Returns whether this value of `eval.suite` is for randomised models. It imports no user's attack."""
    return any(name in SUITES and SUITES[name].randomised for name in names.split(","))


def check_names(names: str) -> None:
    """Raises if this value of `eval.suite` has an unknown name, or an impossible pair. It imports nothing."""
    parts = names.split(",")
    for name in parts:
        if name not in SUITES and not user_code.is_import_path(name):
            listing = f"Choose from: {', '.join(SUITES)}, or your own subclass of arobust.attacks.Attack."
            raise unknown("suite", name, SUITES, listing=listing)
    if len(parts) > 1 and is_randomised(names):
        raise UserError(f"The suites {names} cannot go together: only 'rand' is valid for a randomised model.")


def find(asked: Choice | Sequence[Choice]) -> Suite:
    """Returns one suite of all those asked for, by name or as users' attacks. Names may be joined by commas."""
    choices: list[Any] = [
        part.strip() if isinstance(part, str) else part
        for each in (asked if isinstance(asked, list | tuple) else [asked])
        for part in (each.split(",") if isinstance(each, str) else [each])
    ]
    names = ",".join(own_attack.suite_name(each) if callable(each) else str(each) for each in choices)
    check_names(names)
    parts = list(map(_find_one, choices))

    def columns(threat: Threat, classes: int) -> list[Column]:
        """Each suite takes the threats that it has a rule for, and at least one must."""
        made, attempts = list[Column](), [_attempt(part, threat, classes) for part in parts]
        for column in itertools.chain.from_iterable(_successful(attempts)):
            ours = {each.name for each in made if not own_attack.is_own(each)}  # Our suites overlap.
            made += [column] * (own_attack.is_own(column) or column.name not in ours)
        return made

    return Suite(columns, sum(part.revision for part in parts), is_randomised(names), names, tuple(parts))


def _attempt(suite: Suite, threat: Threat, classes: int) -> list[Column] | NoRuleError:
    try:
        return suite.columns(threat, classes)
    except NoRuleError as error:
        return error


def _successful(attempts: list[list[Column] | NoRuleError]) -> list[list[Column]]:
    """Returns the attempts that gave columns, or raises the first refusal if none did."""
    if attempts and all(isinstance(each, NoRuleError) for each in attempts):
        raise cast(NoRuleError, attempts[0])
    return [each for each in attempts if isinstance(each, list)]


def _find_one(choice: Choice) -> Suite:
    if isinstance(choice, str) and choice in SUITES:
        return SUITES[choice]
    make = user_code.import_named(choice, "attack") if isinstance(choice, str) else choice
    return Suite(functools.partial(own_attack.columns, make), 0)
