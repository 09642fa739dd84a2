"""Saves and restores the training state.

With weight averaging, `weights` is the average, and the weights that training moves are in `optimizer`, under "raw".
An objective's own state is there too, under "objective".
"""

import time
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import numpy as np

from arobust.adapters import modules
from arobust.runs import checkpoint_choice, checkpoint_files
from arobust.runs.directory import RunDirectory
from arobust.runtime import devices, hosts, tuning
from arobust.training.step import TrainState

_SLOW_UPLOAD_SECONDS = 5


class Checkpoints:
    """Saves a run's state in the background, on the leading host, and keeps `keep` of them and the best."""

    def __init__(self, run: RunDirectory, keep: int, routine: Collection[int] = ()) -> None:
        self._directory, self._keep, self._routine, self._after_save = run.checkpoints, keep, routine, run.publish
        self._upload_seconds = 0.0  # of the last save
        self._writer = ThreadPoolExecutor(1, "arobust-checkpoint")
        self._writing: Future | None = None
        self.latest_step: int | None = None

    def restore(self, like: TrainState) -> tuple[TrainState, dict[str, Any]]:
        """Returns the newest undamaged state, on the devices of `like`, and the `progress` that was saved with it.

        If nothing is saved yet, it returns `like` and no progress. Every host must call it.
        """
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
            objective=jax.tree.map_with_path(lambda path, _: optimizer[_name(("objective", *path))], like.objective),
        )
        return devices.put(state, like.step.sharding, may_alias=False), items["progress"]  # type: ignore[arg-type]

    def save(self, step: int, state: TrainState, progress: dict[str, Any], log: checkpoint_choice.Log) -> None:
        """Starts saving the state, once the save before it has ended.

        `progress` is any JSON to keep with it. `log` is the training log so far, from which the best step is chosen.
        """
        if hosts.is_leader():
            self.check(wait=True)
            # Copies, since the next step overwrites the state in place.
            tables = jax.tree.map(np.array, {"weights": state.weights, "optimizer": _for_resuming(state)})
            best = checkpoint_choice.best_step(log, step)
            progress = progress | {"best": next((record for record in log if record["step"] == best), None)}
            self._writing = self._writer.submit(self._write, step, tables, progress, list(log))
        self.latest_step = step

    @property
    def is_behind(self) -> bool:
        """Whether uploads to a bucket are slow, and the last save is still uploading."""
        return self._upload_seconds > _SLOW_UPLOAD_SECONDS and self._writing is not None and not self._writing.done()

    def check(self, *, wait: bool = False) -> None:
        """Re-raises any exception from the background save. With `wait`, it first lets that save end."""
        if self._writing is not None and (wait or self._writing.done()):
            writing, self._writing = self._writing, None
            writing.result()

    def close(self) -> None:
        self._writer.shutdown()
        self.check()

    def _read_newest(self) -> dict[str, Any] | None:
        checkpoint_files.remove_unfinished(self._directory)
        if not checkpoint_files.saved_steps(self._directory):
            checkpoint_files.check_writable(self._directory)
            return None
        items = checkpoint_files.read_newest(self._directory, ("weights", "optimizer"))
        checkpoint_files.set_aside(self._directory, items["step"])
        return items

    def _write(self, step: int, tables: dict[str, checkpoint_files.Arrays], progress: dict, log: list) -> None:
        checkpoint_files.write(self._directory, step, tables, progress)
        checkpoint_files.keep_newest(
            self._directory, self._keep, self._routine, partial(checkpoint_choice.best_step, log)
        )
        tuning.return_free_memory()
        start = time.monotonic()
        self._after_save()
        self._upload_seconds = time.monotonic() - start


def _for_resuming(state: TrainState) -> dict[str, jax.Array]:
    """Returns the arrays that only resuming needs: the optimizer's and objective's state, and unaveraged weights."""
    more = {"objective": state.objective, "raw": state.params | state.buffers if state.average else {}}
    return {_name(path): leaf for tree in (state.optimizer, more) for path, leaf in jax.tree.leaves_with_path(tree)}


def _name(path: tuple) -> str:
    """Returns the dotted name under which a leaf is stored."""
    return jax.tree_util.keystr(path, simple=True, separator=".")
