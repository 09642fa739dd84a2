"""Checkpoints, through Orbax. Nothing else in the package touches its API.

A step's folder has three items. `weights` and `optimizer` are flat tables of named arrays, and `progress` is JSON.
With weight averaging, `weights` is the average, and the weights that training moves are in `optimizer`, under "raw".
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from arobust import files, modules
from arobust.errors import UserError
from arobust.training.step import TrainState


def saved_steps(directory: Path) -> list[int]:
    """The finished checkpoints, oldest first. Orbax gives a folder its plain number only once it is whole."""
    return sorted(int(path.name) for path in directory.glob("*") if path.name.isdecimal())


class Checkpoints:
    """The trainer's handle. Saving goes on in the background until the next save, or `close`."""

    def __init__(self, directory: Path, keep: int) -> None:
        self._directory = directory.resolve()
        options = ocp.CheckpointManagerOptions(max_to_keep=keep, cleanup_tmp_directories=True)
        self._manager = ocp.CheckpointManager(self._directory, options=options)

    def latest_step(self) -> int | None:
        return self._manager.latest_step()

    def save(self, step: int, state: TrainState, progress: dict[str, Any]) -> None:
        items = ocp.args.Composite(
            weights=ocp.args.StandardSave(state.weights),
            optimizer=ocp.args.StandardSave(_for_resuming(state)),
            progress=ocp.args.JsonSave({"format_version": files.FORMAT_VERSION, **progress}),
        )
        if not self._manager.save(step, args=items, force=True):
            raise RuntimeError(f"Orbax skipped the checkpoint of step {step}.")

    def restore(self, step: int, like: TrainState) -> tuple[TrainState, dict[str, Any]]:
        """The saved state, on the devices of `like`, and the `progress` that was saved with it."""
        folder = self._directory / str(step)
        progress = _read_progress(folder)
        weights, optimizer = _read_arrays(folder / "weights"), _read_arrays(folder / "optimizer")
        modules.check_fit(like.weights | _for_resuming(like), weights | optimizer, folder)
        raw = {name: optimizer[f"raw.{name}"] for name in like.average} or weights
        state = TrainState(
            step=np.int32(step),  # type: ignore[arg-type]
            params={name: raw[name] for name in like.params},  # type: ignore[misc]
            buffers={name: raw[name] for name in like.buffers},  # type: ignore[misc]
            optimizer=jax.tree.map_with_path(lambda path, _: optimizer[_name(path)], like.optimizer),
            average={name: weights[name] for name in like.average},  # type: ignore[misc]
        )
        return jax.device_put(state, like.step.sharding, may_alias=False), progress

    def close(self) -> None:
        self._manager.close()


def read_weights(directory: Path, step: int) -> dict[str, np.ndarray]:
    """One checkpoint's weights. Nothing is written, so it is safe beside a running trainer."""
    folder = directory.resolve() / str(step)
    _read_progress(folder)
    return _read_arrays(folder / "weights")


def _read_progress(folder: Path) -> dict[str, Any]:
    with _explained(folder):
        progress = ocp.JsonCheckpointHandler().restore(epath.Path(folder / "progress"))
    files.check_version(progress.pop("format_version", None), folder)
    return progress


def _read_arrays(folder: Path) -> dict[str, np.ndarray]:
    """As host arrays, so that the devices that saved them do not matter."""
    with _explained(folder.parent), contextlib.closing(ocp.PyTreeCheckpointHandler()) as reader:
        as_numpy = {name: ocp.RestoreArgs(np.ndarray) for name in reader.metadata(epath.Path(folder)).tree}
        return reader.restore(epath.Path(folder), args=ocp.args.PyTreeRestore(restore_args=as_numpy))


@contextlib.contextmanager
def _explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Orbax and TensorStore raise many kinds, plain Exception among them
        raise UserError(
            f"The checkpoint {folder} cannot be read ({str(error).splitlines()[0][:150]}).\n"
            "Restore it from a copy, or move it away to fall back to the one before."
        ) from error


def _for_resuming(state: TrainState) -> dict[str, jax.Array]:
    return _by_path(state.optimizer) | _by_path({"raw": state.params | state.buffers} if state.average else {})


def _name(path: tuple) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _by_path(tree: Any) -> dict[str, jax.Array]:
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}
