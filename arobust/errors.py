"""The errors that the command line shows without a traceback."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """A mistake that you can put right, such as a bad setting. The message names the cause and the next step.

    >>> import arobust
    >>> try:
    ...     arobust.recipe("cifar1")
    ... except arobust.UserError as error:
    ...     print(str(error).splitlines()[0])
    Unknown recipe 'cifar1'. Did you mean 'cifar10' or 'cifar100'?
    """


class DamagedError(UserError):
    """A stored file is missing or cannot be read. Callers that can rebuild it, or do without it, catch this."""


def unknown(kind: str, name: object, choices: Iterable[str], *, listing: str = "") -> UserError:
    """Returns the error for a `name` that is not among `choices`, with the closest ones as suggestions.

    `listing` replaces the full list of choices, for when there are too many to show.
    """
    choices = list(choices)
    close = difflib.get_close_matches(str(name), choices, n=3)
    guess = f" Did you mean {' or '.join(map(repr, close))}?" if close else ""
    accepted = listing or f"Choose from: {', '.join(choices)}."
    return UserError(f"Unknown {kind} {name!r}.{guess}\n{accepted}")
