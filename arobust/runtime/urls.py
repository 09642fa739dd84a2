"""Refuses a URL where a path is needed, without repeating it: a URL may hold a password or a token."""

import os
import re
from pathlib import Path

from arobust.errors import UserError

# As a path, a URL loses one of its two slashes, and may have been given the current folder in front.
_URL = re.compile(r"(?:^|/)[A-Za-z][A-Za-z0-9+.-]+:/")


def refuse_url(key: str, value: str | os.PathLike[str]) -> None:
    """Raises UserError if `value`, which `key` names in the message, is a URL rather than an existing path."""
    if _URL.search(Path(value).as_posix()) and not os.path.exists(os.path.expanduser(value)):  # noqa: PTH110, PTH111 (Path's may raise)
        raise UserError(f"{key} is a URL, but must be a local path.\nDownload or mount it, and give its path.")
