"""Writes files so that they are either whole or absent, and checks the format version of those that it reads."""

import contextlib
import hashlib
import io
import json
import os
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from arobust.errors import DamagedError, UserError

FORMAT_VERSION = 2  # `runs/migrations.py` upgrades what earlier ones stored.
ARRAY_ERRORS = OSError, ValueError, EOFError, TypeError, zipfile.BadZipFile, zlib.error  # of a damaged .npz file


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "arobust")


def write_atomically(path: Path, content: bytes | str) -> None:
    """Replaces the file in one move, so that a kill leaves either the old content or the new. Text is UTF-8."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            # Text may quote the name of a file that is not UTF-8.
            file.write(content.encode(errors="replace") if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, fields: dict[str, Any]) -> None:
    """Writes `fields`, and the format version before them."""
    versioned = {"format_version": FORMAT_VERSION, **fields}
    write_atomically(path, json.dumps(versioned, indent=2, allow_nan=False) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """Returns the fields that `write_json` was given."""
    return read_versioned(path)[1]


def read_versioned(path: Path) -> tuple[int, dict[str, Any]]:
    """Returns a JSON file's format version, and its other fields."""
    try:
        fields = json.loads(path.read_bytes())
        version = fields.pop("format_version")
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError) as error:
        raise DamagedError(f"{path} is missing.") from error
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DamagedError(f"{path} is damaged, or was not written by arobust.") from error
    check_version(version, path)
    return version, fields


def read_json_lines(path: Path) -> list[dict[str, Any]]:
    """Returns the records of a log, or none if it does not exist. A line that a kill cut short is skipped."""
    records = []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with contextlib.suppress(ValueError, KeyError, TypeError):
            record = json.loads(line)
            records.append((record["format_version"], record))
    for version, _ in records:
        check_version(version, path)
    return [record for _, record in records]


def write_arrays(path: Path, arrays: dict[str, np.ndarray]) -> None:
    content = io.BytesIO()
    np.savez_compressed(content, allow_pickle=False, **arrays)
    write_atomically(path, content.getvalue())


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        with np.load(path, allow_pickle=False) as archive:
            return dict(archive)
    except ARRAY_ERRORS as error:
        raise DamagedError(f"{path} is missing or damaged.") from error


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def short_sha256(path: Path) -> str:
    return sha256(path)[:16]


def check_version(version: object, source: object) -> None:
    """Refuses a file of a format version that this release does not know. `source` names the file in the message."""
    if version not in range(1, FORMAT_VERSION + 1):
        raise UserError(
            f"{source} has format version {version!r}, and this arobust reads versions up to {FORMAT_VERSION}.\n"
            "Upgrade arobust to open it."
        )
