"""Reads text files that users write, in UTF-8 or, if a byte-order mark says so, in UTF-16."""

import os
from pathlib import Path

import webencodings

from arobust.errors import UserError


def read_lines(name: str | Path, what: str) -> list[str]:
    """Returns the lines of a file, stripped. `what` says in an error message which kind of file it is."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's raises on "~nobody-known")
    try:
        return decode_lines(path.read_bytes(), path)
    except OSError as error:
        raise UserError(f"Cannot read {what} {path}: {error.strerror}.\nCheck its path and permissions.") from error


def decode_lines(content: bytes, path: Path) -> list[str]:
    """Returns the stripped lines of `content`, which came from the file `path`."""
    try:
        return [line.strip() for line in webencodings.decode(content, "utf-8", errors="strict")[0].splitlines()]
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not text in UTF-8 or UTF-16 ({error}).\nSave it as UTF-8.") from error
