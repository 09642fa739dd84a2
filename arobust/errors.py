"""The error that the command line shows without a traceback."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """Something that the user can put right. The message names the cause and the next step."""


def unknown(kind: str, name: object, choices: Iterable[str], *, listing: str = "") -> UserError:
    """The error for a name outside `choices`. `listing` says where to find them, if they are too many."""
    choices = list(choices)
    close = difflib.get_close_matches(str(name), choices, n=3)
    guess = f" Did you mean {' or '.join(map(repr, close))}?" if close else ""
    accepted = listing or f"Choose from: {', '.join(choices)}."
    return UserError(f"Unknown {kind} {name!r}.{guess}\n{accepted}")
