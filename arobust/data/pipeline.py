"""Turns a split into what a model sees: augmented batches for training, and plain images for evaluation."""

import contextlib
import sys
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from arobust.data.split import Split
from arobust.data.transforms.augmentation import steps_for
from arobust.data.transforms.resize_and_crop import central_square
from arobust.errors import UserError
from arobust.runtime.tuning import usable_cores

Batch = tuple[np.ndarray, np.ndarray]

_PREFETCHED_BATCHES = 4
# Workers are threads, as Pillow releases the GIL to decode and resize. The rest of the work limits their useful number.
_MOST_WORKERS = 16
# Up to this size, work on an image in memory holds the GIL, so threads would only compete with the training loop.
_SMALL_IMAGE_SIZE = 64


def training_batches(
    split: Split,
    *,
    image_size: int,
    augmentation: tuple[str, ...],
    batch_size: int,
    seed: int,
    start_step: int = 0,
    process_index: int = 0,
    process_count: int = 1,
    workers: int | None = None,
) -> Generator[Batch, None, None]:
    """Returns endless batches of uint8 NHWC images and int32 labels, prefetched until the generator is closed.

    The passes over `split`, each in a new order, form one stream that is cut into batches of `batch_size`, so a batch
    can span passes. Batch k depends on `seed` and k alone. Each process gets its contiguous share. `workers` threads
    read and augment the images; None chooses their number.
    """
    import grain

    steps = steps_for(augmentation, image_size)
    if workers is not None and workers < 1:
        raise UserError(f"The number of workers is {workers}. Give at least 1, or leave it unset.")
    if not 0 <= process_index < process_count:
        raise ValueError(f"There is no process {process_index} among {process_count}.")
    if batch_size <= 0 or batch_size % process_count:
        raise UserError(f"The batch size {batch_size} is not a positive multiple of {process_count} processes.")
    share = batch_size // process_count

    def example(index: int, rng: np.random.Generator) -> tuple[np.ndarray, np.int32]:
        image = split.images[index]
        for step in steps:
            image = step(image, rng)
        return image, split.labels[index]

    # Random draws belong to a position in this stream, so sharding and resuming cannot change them.
    examples = grain.MapDataset.range(len(split)).seed(seed).shuffle().repeat().random_map(example)

    starts = range(start_step * batch_size + process_index * share, sys.maxsize, batch_size)
    return _stream(examples, starts, share, workers or _choose_workers(split, image_size))


def _stream(examples: Any, starts: range, share: int, workers: int) -> Generator[Batch, None, None]:
    """Yields the `share` examples that begin at each of `starts` as a batch.

    It is a separate generator so that `training_batches` reports bad arguments at the call, not at the first batch.
    """
    import grain

    with _mapper(workers) as map_in_order:

        def batch(start: int) -> Batch:
            images, labels = zip(*map_in_order(examples.__getitem__, range(start, start + share)), strict=True)
            return np.stack(images), np.array(labels, np.int32)

        # The workers share one batch at a time, so memory does not grow with their number.
        options = grain.ReadOptions(num_threads=1, prefetch_buffer_size=_PREFETCHED_BATCHES)
        batches = grain.MapDataset.range(starts.start, starts.stop, starts.step).map(batch)
        with contextlib.closing(iter(batches.to_iter_dataset(options))) as iterator:
            yield from iterator


class EvaluationImages:
    """Presents a split's images as a float32 NHWC array in [0, 1], converting only those that are indexed.

    The short side is resized to `image_size / crop_fraction`, and the central `image_size` square is kept.
    """

    dtype = np.dtype(np.float32)

    def __init__(self, split: Split, image_size: int, crop_fraction: float = 1.0) -> None:
        if not 0 < crop_fraction <= 1:
            raise UserError(f"The crop fraction is {crop_fraction}. It must be above 0 and at most 1, such as 0.875.")
        self._images, self._crop_fraction = split.images, crop_fraction
        self._workers = _choose_workers(split, image_size)
        self.shape = (len(split), image_size, image_size, 3)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: int | slice | np.ndarray) -> np.ndarray:
        rows = np.arange(len(self))[index]
        pixels = np.empty((rows.size, *self.shape[1:]), np.uint8)
        with _mapper(min(self._workers, rows.size)) as map_in_order:
            for slot, image in enumerate(map_in_order(self._view, rows.ravel().tolist())):
                pixels[slot] = image
        return pixels.reshape(rows.shape + self.shape[1:]) / np.float32(255)

    def _view(self, row: int) -> np.ndarray:
        return central_square(self._images[row], self.shape[1], self._crop_fraction)


def _choose_workers(split: Split, image_size: int) -> int:
    if isinstance(split.images, np.ndarray) and image_size <= _SMALL_IMAGE_SIZE:
        return 1
    return min(usable_cores(), _MOST_WORKERS)


@contextlib.contextmanager
def _mapper(workers: int) -> Iterator[Callable[..., Iterator[Any]]]:
    """Provides a replacement for `map` that spreads its calls over `workers` threads."""
    if workers <= 1:
        yield map
        return
    pool = ThreadPoolExecutor(workers, thread_name_prefix="arobust-data")
    try:
        yield pool.map
    finally:
        pool.shutdown(cancel_futures=True)
