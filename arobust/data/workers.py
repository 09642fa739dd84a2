"""Makes batches ahead of time in grain's worker processes, since threads would share one interpreter lock."""

import atexit
import contextlib
import functools
import itertools
import multiprocessing
import os
import pickle
import shutil
import signal
import sys
import tempfile
import threading
import types
import weakref
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle
import numpy as np

from arobust.errors import UserError
from arobust.runtime.tuning import usable_cores

T = TypeVar("T")

_BATCHES_AHEAD = 4  # when a thread makes them instead of processes
# Larger arrays go through shared memory: a worker blocked on a full pipe cannot be stopped, and its death goes unseen.
_LEAST_SHARED_BYTES = 2**12
_LEAST_PIXELS = 2**22  # Less work than this does not repay the seconds that a process takes to start.
_SMALL_IMAGE_SIZE = 64

_streams: weakref.WeakSet[Generator] = weakref.WeakSet()


def choose_count(images: int, image_size: int, *, feeds_accelerator: bool) -> int:
    """Returns how many worker processes to start for this many images. With 0, a thread does their work."""
    # A worker of `multiprocessing.Pool` may not start processes of its own.
    if images * image_size**2 < _LEAST_PIXELS or multiprocessing.current_process().daemon:
        return 0
    most = (8 if image_size <= _SMALL_IMAGE_SIZE else 32) if feeds_accelerator else usable_cores() // 4
    return max(min(usable_cores() - 1, most), 1)


def stream(make: Callable[[int], T], indices: range, workers: int) -> Generator[T, None, None]:
    """Yields `make(index)` for each index in order, and works ahead until the generator is closed."""
    batches = _stream(make, indices, workers)
    _streams.add(batches)
    return batches


@atexit.register
def _close_streams() -> None:
    """Closes the streams that a program left open, while Python still has the modules that closing needs."""
    for batches in list(_streams):
        batches.close()


def _stream(make: Callable[[int], T], indices: range, workers: int) -> Generator[T, None, None]:
    import grain

    def dataset(function: Callable[[int], T], threads: int) -> Any:
        options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=threads * _BATCHES_AHEAD)
        return grain.MapDataset.range(indices.start, indices.stop).map(function).to_iter_dataset(options)

    if not workers:
        with contextlib.closing(iter(dataset(make, threads=1))) as iterator:
            yield from iterator
        return
    if multiprocessing.current_process().daemon:
        raise UserError("A daemonic process, such as a Pool's, cannot start workers. Leave data.workers unset.")
    options = grain.MultiprocessingOptions(min(workers, len(indices)), per_worker_buffer_size=1)
    with tempfile.TemporaryDirectory(prefix="arobust-input-") as folder, _explained_crash():
        batches = dataset(_SharedFunction(make, Path(folder)), threads=0)
        transport = grain.experimental.DatasetOptions(min_shm_size=_LEAST_SHARED_BYTES)
        batches = grain.experimental.WithOptionsIterDataset(batches, transport)
        batches = batches.mp_prefetch(options, worker_init_fn=functools.partial(_prepare_worker, folder)).map(_copied)
        with contextlib.closing(iter(batches)) as iterator:
            with ThreadPoolExecutor(1) as starter:
                first = starter.submit(_start, iterator, options.num_workers).result()
            while first:
                yield first.pop(0)
            yield from iterator


class _SharedFunction:
    """Calls a function that is stored in a folder. All workers map its arrays from there, and so share one copy."""

    def __init__(self, function: Callable[[int], Any], folder: Path) -> None:
        self._arrays: list[Path] = []

        def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
            if is_large := buffer.raw().nbytes > 2**12:
                self._arrays.append(folder / str(len(self._arrays)))
                self._arrays[-1].write_bytes(buffer.raw())
            return not is_large

        self._pickled = cloudpickle.dumps(function, protocol=5, buffer_callback=stays_in_pickle)

    @functools.cached_property
    def _function(self) -> Callable[[int], Any]:
        return pickle.loads(self._pickled, buffers=[np.memmap(path, mode="r") for path in self._arrays])

    def __call__(self, index: int) -> Any:
        return self._function(index)


def _copied(batch: Any) -> Any:
    """Copies an array, or a tuple of them, out of shared memory. That is then freed however long the batch is kept."""
    return tuple(map(np.array, batch)) if isinstance(batch, tuple) else np.array(batch)


def _start(iterator: Iterator[T], workers: int) -> list[T]:
    """Returns a first batch from each worker. Call it in a thread of its own, whose signal mask the workers inherit."""
    # A terminal or a scheduler signals the whole group, and the trainer still needs batches until it has saved.
    if os.name == "posix":
        resource_tracker.ensure_running()  # Starting it would unblock the signals again.
        signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM))
    # A new process imports `__main__`, and so would train again in a script without `if __name__ == "__main__"`.
    script, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    try:
        return list(itertools.islice(iterator, workers))
    finally:
        sys.modules["__main__"] = script


def _prepare_worker(folder: str, *_: int) -> None:
    """Keeps a new worker off the accelerator, and makes it end and clean up if its parent is killed."""
    import jax  # grain has imported it already

    jax.config.update("jax_platforms", "cpu")
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Windows has no signal masks.

    def exit_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()


@contextlib.contextmanager
def _explained_crash() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "terminated unexpectedly" not in str(error):
            raise
        raise UserError(
            f"A process that prepares images has died: {error}\n"
            "Memory may have run out, or /dev/shm (in Docker, raise --shm-size). Or lower data.workers."
        ) from error
