"""Imports what a config names as "package.module:name": a user's own network, objective or attack."""

import hashlib
import importlib
import sys
from pathlib import Path
from typing import Any

from arobust.errors import UserError


def is_import_path(name: str) -> bool:
    return ":" in name


def import_named(name: str, what: str) -> Any:
    """Returns the object that `name` stands for. `what` says what it should be, for the error message."""
    module, _, attribute = name.partition(":")
    # The installed command, unlike `python launch.py`, does not look in the working directory by itself.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"Cannot import the {what} {name!r}: {error}.\n"
            "Write it as 'package.module:name', importable from the working directory or PYTHONPATH."
        ) from error


def file_sha256(name: str) -> str | None:
    """Returns the hash of the file that an imported "package.module:name" stands in, or None if it has none."""
    path = getattr(sys.modules.get(name.partition(":")[0]), "__file__", None)
    return hashlib.sha256(Path(path).read_bytes()).hexdigest() if path and Path(path).is_file() else None
