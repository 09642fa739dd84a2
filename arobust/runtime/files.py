"""Files that are either whole or absent, and that say which format they are in."""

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

from arobust.errors import UserError

FORMAT_VERSION = 1


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "arobust")


def write_atomically(path: Path, content: bytes | str) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, fields: dict[str, Any]) -> None:
    stamped = {"format_version": FORMAT_VERSION, **fields}
    write_atomically(path, json.dumps(stamped, indent=2, allow_nan=False) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """The fields that `write_json` was given."""
    try:
        fields = json.loads(path.read_bytes())
        version = fields.pop("format_version")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(
            f"{path} is damaged, or was not written by arobust.\nRestore it, or choose another --workdir."
        ) from error
    check_version(version, path)
    return fields


def read_json_lines(path: Path) -> list[dict[str, Any]]:
    """The records of a log, if it exists, without any line that a kill cut short."""
    records = []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with contextlib.suppress(ValueError):
            records.append(json.loads(line))
    for record in records:
        check_version(record.get("format_version"), path)
    return records


def write_arrays(path: Path, arrays: dict[str, np.ndarray]) -> None:
    content = io.BytesIO()
    np.savez_compressed(content, allow_pickle=False, **arrays)
    write_atomically(path, content.getvalue())


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        with np.load(path, allow_pickle=False) as archive:
            return dict(archive)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{path} is missing or damaged. Remove that evaluation's folder to run it afresh.") from error


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_version(version: object, source: object) -> None:
    if version != FORMAT_VERSION:
        raise UserError(
            f"{source} has format version {version!r}, and this arobust reads version {FORMAT_VERSION}.\n"
            "Upgrade arobust to open it."
        )
