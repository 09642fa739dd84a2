"""Saving and restoring the training state.

With weight averaging, `weights` is the average, and the weights that training moves are in `optimizer`, under "raw".
"""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

from arobust.runs import checkpoint_files
from arobust.runtime import devices, hosts, modules, tuning
from arobust.training.step import TrainState


class Checkpoints:
    """The trainer's handle. The leading host writes in the background, and then calls `after_save`."""

    def __init__(self, directory: Path, keep: int, after_save: Callable[[], None]) -> None:
        self._directory, self._keep, self._after_save = directory, keep, after_save
        self._writer = ThreadPoolExecutor(1, "arobust-checkpoint")
        self._writing: Future | None = None
        self.latest_step: int | None = None

    def restore(self, like: TrainState) -> tuple[TrainState, dict[str, Any]]:
        """The newest sound state, on the devices of `like`, and its `progress`. Without any, `like` itself."""
        items = hosts.from_leader(self._read_newest)
        if items is None:
            return like, {}
        self.latest_step, weights, optimizer = items["step"], items["weights"], items["optimizer"]
        modules.check_fit(like.weights | _for_resuming(like), weights | optimizer, self._directory / str(items["step"]))
        raw = {name: optimizer[f"raw.{name}"] for name in like.average} or weights
        state = TrainState(
            step=np.int32(items["step"]),  # type: ignore[arg-type]
            params={name: raw[name] for name in like.params},
            buffers={name: raw[name] for name in like.buffers},
            optimizer=jax.tree.map_with_path(lambda path, _: optimizer[_name(path)], like.optimizer),
            average={name: weights[name] for name in like.average},
        )
        return devices.put(state, like.step.sharding, may_alias=False), items["progress"]  # type: ignore[arg-type]

    def save(self, step: int, state: TrainState, progress: dict[str, Any]) -> None:
        if hosts.is_leader():
            self.check(wait=True)
            # Copies, since the next step overwrites the state in place.
            tables = jax.tree.map(np.array, {"weights": state.weights, "optimizer": _for_resuming(state)})
            self._writing = self._writer.submit(self._write, step, tables, progress)
        self.latest_step = step

    def check(self, *, wait: bool = False) -> None:
        """Raises what the last save has run into."""
        if self._writing is not None and (wait or self._writing.done()):
            writing, self._writing = self._writing, None
            writing.result()

    def close(self) -> None:
        self._writer.shutdown()
        self.check()

    def _read_newest(self) -> dict[str, Any] | None:
        checkpoint_files.remove_unfinished(self._directory)
        if not checkpoint_files.saved_steps(self._directory):
            return None
        items = checkpoint_files.read_newest(self._directory, ("weights", "optimizer"))
        checkpoint_files.set_aside(self._directory, items["step"])
        return items

    def _write(self, step: int, tables: dict[str, checkpoint_files.Arrays], progress: dict[str, Any]) -> None:
        checkpoint_files.write(self._directory, step, tables, progress)
        checkpoint_files.keep_newest(self._directory, self._keep)
        tuning.return_free_memory()
        self._after_save()


def _for_resuming(state: TrainState) -> dict[str, jax.Array]:
    return _by_path(state.optimizer) | _by_path({"raw": state.params | state.buffers} if state.average else {})


def _name(path: tuple) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _by_path(tree: Any) -> dict[str, jax.Array]:
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}
