"""Reads and writes a run's JSON files as typed records. An older format is upgraded as it is read.

The records themselves are in `provenance.py`, `results.py`, `columns.py` and `analysis.py`.
"""

import json
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import TypeVar

import msgspec

import arobust
from arobust.errors import DamagedError
from arobust.runs import migrations
from arobust.runtime import files, hosts


class Record(msgspec.Struct, frozen=True, omit_defaults=True):
    """A frozen record. A field with its default value is left out of the file, so a new one needs no migration."""


R = TypeVar("R", bound=Record)

replace = msgspec.structs.replace
as_fields = msgspec.structs.asdict
as_json = msgspec.to_builtins


def library_versions() -> dict[str, str]:
    """Returns the `versions` field: those of the libraries that can change a figure."""
    libraries = {name: version(name) for name in ("jax", "jaxlib", "flax", "optax", "numpy")}
    return {"arobust": arobust.__version__, **libraries}


def from_leader(read_record: Callable[[], R], kind: type[R]) -> R:
    """Calls `read_record` on the leading host, and gives its record to every host. Every host must call it."""
    return msgspec.convert(json.loads(hosts.from_leader(lambda: json.dumps(as_json(read_record())))), kind)


def write(path: Path, record: Record) -> None:
    files.write_json(path, as_json(record))


def read(path: Path, kind: type[R]) -> R:
    """Returns the record in a file. Raises DamagedError if a field is missing or has the wrong type."""
    try:
        return msgspec.convert(migrations.read_json(path), kind)
    except msgspec.ValidationError as error:
        raise DamagedError(f"{path} is damaged: {error}.") from error
