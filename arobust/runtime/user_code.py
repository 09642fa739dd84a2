"""Imports what a config names as "package.module:name": a user's own network, objective, optimizer or attack."""

import contextlib
import contextvars
import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from arobust.errors import UserError

_GIVEN = contextvars.ContextVar[Mapping[str, Any]]("given")


def is_import_path(name: str) -> bool:
    return ":" in name


@contextlib.contextmanager
def naming(value: Any) -> Iterator[str]:
    """Yields a name for a class or an instance that may not be importable. Meanwhile, that name stands for it."""
    kind = value if isinstance(value, type) else type(value)
    token = _GIVEN.set({(name := f"{kind.__module__}:{kind.__name__}"): value})
    try:
        yield name
    finally:
        _GIVEN.reset(token)


def is_given(name: str) -> bool:
    """Returns whether `name` comes from `naming`."""
    return name in _GIVEN.get({})


def import_named(name: str, what: str) -> Any:
    """Returns the object that `name` stands for. `what` says what it should be, for the error message."""
    if is_given(name):
        return _GIVEN.get()[name]
    module, _, attribute = name.partition(":")
    _search_working_directory()
    try:
        return getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"Cannot import the {what} {name!r}: {error}.\n"
            "Write it as 'package.module:name', importable from the working directory or PYTHONPATH."
        ) from error


def locate(name: str) -> str:
    """Returns the file or folder at which importing `name` would begin, or "" if there is none. It runs nothing."""
    _search_working_directory()
    try:
        top = name.partition(":")[0].partition(".")[0]
        spec = None if top == "__main__" else importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return ""
    places = (spec.submodule_search_locations or [spec.origin or ""] * spec.has_location) if spec else []
    return os.pathsep.join(dict.fromkeys(map(os.path.realpath, places)))


def _search_working_directory() -> None:
    # The installed command, unlike `python launch.py`, does not look there by itself.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
