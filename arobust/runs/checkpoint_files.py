"""Reads and writes checkpoints through Orbax. No other module uses Orbax's API.

A step's folder has three items. `weights` and `optimizer` are flat tables of named arrays, and `progress` is JSON.
Every host holds all of the state, so one process reads and writes it, as NumPy arrays that fit any devices.
"""

import contextlib
import logging
import os
import re
import shutil
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from arobust.errors import DamagedError, UserError
from arobust.runs import migrations
from arobust.runs.plain_paths import plain_path
from arobust.runtime import failures, files, hosts

logger = logging.getLogger(__name__)

Arrays = dict[str, np.ndarray]

_UNFINISHED = ".orbax-checkpoint-tmp"


def saved_steps(directory: Path) -> list[int]:
    """Returns the steps of the finished checkpoints, oldest first. A folder gets its plain number once it is whole."""
    return sorted(int(path.name) for path in directory.glob("*") if path.name.isdecimal())


def write(directory: Path, step: int, tables: dict[str, Arrays], progress: dict[str, Any]) -> None:
    """Saves a checkpoint and reads it back. If either fails, it raises and leaves no checkpoint of this step."""
    _save(directory, step, tables, progress)
    try:
        for name in tables:  # One at a time, to save memory.
            read(directory, step, [name])
    except DamagedError as error:
        _discard(directory, step)
        raise UserError(
            f"The checkpoint of step {step} was written but cannot be read back ({failures.quote(error)})\n"
            "The earlier ones are kept. Check the disk, or move the run to another --workdir."
        ) from error


def check_writable(directory: Path) -> None:
    """Saves and reads a tiny checkpoint, so that a path or file system that cannot hold one shows before training."""
    trial = directory / f"trial{_UNFINISHED}"
    try:
        write(trial, 0, {"weights": {"trial": np.ones(1000)}}, {})
    except UserError:
        raise
    except Exception as error:  # Orbax and TensorStore raise many kinds
        raise UserError(
            f"Checkpoints cannot be stored in {directory}: {failures.quote(error)}\n"
            "Choose a --workdir with a plainer name, or on another file system."
        ) from error
    finally:
        remove_unfinished(directory)


def _save(directory: Path, step: int, tables: dict[str, Arrays], progress: dict[str, Any]) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    checksums = {name: _checksum(table) for name, table in tables.items()}
    # Orbax refuses an empty table, as a network without weights has. Its checksum still records it.
    items = {name: ocp.args.PyTreeSave(table) for name, table in tables.items() if table}
    items["progress"] = ocp.args.JsonSave({"format_version": files.FORMAT_VERSION, "crc32": checksums, **progress})
    registry = ocp.handlers.DefaultCheckpointHandlerRegistry()
    for name, item in items.items():
        kind = ocp.PyTreeCheckpointHandler if name in tables else ocp.JsonCheckpointHandler
        registry.add(name, type(item), kind(**_alone()))
    composite = ocp.CompositeOptions(**_alone())
    handler = ocp.CompositeCheckpointHandler(handler_registry=registry, composite_options=composite)
    try:
        with plain_path(directory) as plain, ocp.Checkpointer(handler, **_alone()) as checkpointer:
            checkpointer.save(plain / str(step), args=ocp.args.Composite(**items))
    except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
        remove_unfinished(directory)
        if not (code := re.search(r"(?:os_error_code='|Errno )(\d+)", str(error))):
            raise
        raise UserError(
            f"The checkpoint of step {step} cannot be written to {directory}: {os.strerror(int(code[1]))}.\n"
            "The earlier ones are kept. Free some disk space or allow writing, then run the same command again."
        ) from error


def read(directory: Path, step: int, tables: Sequence[str]) -> dict[str, Any]:
    """Returns the named tables and `progress`. It writes nothing, so it is safe beside a running trainer."""
    folder = directory / str(step)
    with _as_damage(folder), plain_path(folder) as plain:
        progress = ocp.JsonCheckpointHandler(**_alone()).restore(epath.Path(plain / "progress"))
        version = progress.pop("format_version")
    files.check_version(version, folder)
    items = {"progress": progress}
    with _as_damage(folder), contextlib.closing(ocp.PyTreeCheckpointHandler(**_alone())) as reader:
        for name in tables:
            if progress["crc32"][name] == _checksum({}) and not (folder / name).exists():
                items[name] = {}
                continue
            with migrations.checkpoint_table(folder / name, version) as table, plain_path(table) as plain:
                item = epath.Path(plain)
                as_numpy = {path: ocp.RestoreArgs(np.ndarray) for path in reader.metadata(item).tree}
                items[name] = reader.restore(item, args=ocp.args.PyTreeRestore(restore_args=as_numpy))
            if _checksum(items[name]) != progress["crc32"][name]:
                raise ValueError(f"its {name} do not match their checksum")
    return items


def read_newest(directory: Path, tables: Sequence[str]) -> dict[str, Any]:
    """Returns the newest undamaged checkpoint as `read` does, with its `step`. At least one must have been saved."""
    *earlier, step = saved_steps(directory)
    while True:
        try:
            return {"step": step, **read(directory, step, tables)}
        except DamagedError as error:
            if not earlier:
                raise DamagedError(
                    f"{error} No checkpoint before it is left.\n"
                    "Restore one from a copy, or move them all away to train from the start."
                ) from error
            step = earlier.pop()
            logger.warning("%s Falling back to step %d.", error, step)


def set_aside(directory: Path, after_step: int) -> None:
    """Moves the checkpoints after a step, which are damaged, to damaged/, so that those steps can be saved again."""
    for step in saved_steps(directory):
        if step > after_step:
            (shelf := directory / "damaged").mkdir(exist_ok=True)
            copies = len(list(shelf.glob(f"{step}-*")))
            place = (directory / str(step)).rename(shelf / f"{step}-{copies + 1}")
            logger.warning("The damaged checkpoint of step %d is kept as %s.", step, place)


def keep_newest(directory: Path, count: int, routine: Collection[int], best_up_to: Callable[[int], int | None]) -> None:
    """Keeps the newest `count` checkpoints and, for each, the best one up to its step. Deletes the rest.

    Beyond the newest two, `routine` steps come first, or saves by the clock would push all earlier epochs out.
    """
    saved = saved_steps(directory)
    kept = sorted(saved, key=lambda step: (step in saved[-2:] or step in routine, step))[-count:]
    for step in set(saved) - {*kept, *map(best_up_to, kept)}:
        _discard(directory, step)


def remove_unfinished(directory: Path) -> None:
    """Deletes what an interrupted save or deletion has left behind."""
    for path in directory.glob(f"*{_UNFINISHED}*"):
        shutil.rmtree(path, ignore_errors=True)


def _discard(directory: Path, step: int) -> None:
    # Renamed first, so that a kill cannot leave half of it under its number.
    (directory / str(step)).rename(directory / f"{step}{_UNFINISHED}")
    remove_unfinished(directory)


def _alone() -> dict[str, Any]:
    """Returns the options that keep Orbax from waiting for the other hosts."""
    here = hosts.index()
    return {"multiprocessing_options": ocp.options.MultiprocessingOptions(primary_host=here, active_processes={here})}


def _checksum(table: Arrays) -> int:
    """Returns a CRC of the arrays' bytes. Orbax notices a missing or short file, but not a changed byte."""
    checksum = 0
    for name in sorted(table):
        checksum = zlib.crc32(table[name].tobytes(), checksum)
    return checksum


@contextlib.contextmanager
def _as_damage(folder: Path) -> Iterator[None]:
    """Turns a failure to read the checkpoint in `folder` into a DamagedError."""
    try:
        yield
    except (PermissionError, MemoryError):
        raise
    except Exception as error:  # Orbax and TensorStore raise many kinds, plain Exception among them
        raise DamagedError(f"The checkpoint {folder} is damaged ({failures.first_line(error)}).") from error
