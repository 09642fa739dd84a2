"""Turns a split into what a model sees: augmented batches for training, and plain images for evaluation."""

import contextlib
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from arobust.data.formats.extra_npz import ExtraImages
from arobust.data.split import Split
from arobust.data.transforms.augmentation import steps_for
from arobust.data.transforms.resize_and_crop import central_square
from arobust.errors import UserError
from arobust.runtime.tuning import usable_cores

Batch = tuple[np.ndarray, np.ndarray]
Example = tuple[np.ndarray, int]

_ENDLESS = 2**40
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
    extra: ExtraImages | None = None,
    extra_per_batch: int = 0,
) -> Generator[Batch, None, None]:
    """Returns endless batches of uint8 NHWC images and int32 labels, prefetched until the generator is closed.

    The passes over `split`, each in a new order, form one stream that is cut into batches of `batch_size`, so a batch
    can span passes. Batch k depends on `seed` and k alone. Each process gets its contiguous share. `workers` threads
    read and augment the images; None chooses their number. `extra_per_batch` images of each batch are instead drawn
    from `extra`, with replacement.
    """
    import grain

    steps = steps_for(augmentation, image_size)
    if workers is not None and workers < 1:
        raise UserError(f"The number of workers is {workers}. Give at least 1, or leave it unset.")
    if not 0 <= process_index < process_count:
        raise ValueError(f"There is no process {process_index} among {process_count}.")
    if batch_size <= 0 or batch_size % process_count:
        raise UserError(f"The batch size {batch_size} is not a positive multiple of {process_count} processes.")

    def augmented(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        for step in steps:
            image = step(image, rng)
        return image

    def own_example(index: int, rng: np.random.Generator) -> Example:
        return augmented(split.images[index], rng), split.labels[index]

    # Random draws belong to a position in this stream, so sharding and resuming cannot change them.
    own = grain.MapDataset.range(len(split)).seed(seed).shuffle().repeat().random_map(own_example)
    own_per_batch = batch_size - extra_per_batch

    def example(step: int, place: int) -> Example:
        if place < own_per_batch:
            return own[step * own_per_batch + place]  # type: ignore[return-value]
        assert extra is not None
        rng = np.random.default_rng([seed, step, place])
        image, label = extra[int(rng.integers(len(extra)))]
        return augmented(image, rng), label

    def share_of(step: int) -> list[tuple[int, int]]:
        # Shuffled, so that each device and accumulation step gets images of both kinds.
        order = np.random.default_rng([seed, step]).permutation(batch_size) if extra else np.arange(batch_size)
        return [(step, place) for place in order.reshape(process_count, -1)[process_index].tolist()]

    return _stream(example, share_of, start_step, workers or _choose_workers(split, image_size))


def _stream(
    example: Callable[[int, int], Example],
    share_of: Callable[[int], list[tuple[int, int]]],
    start_step: int,
    workers: int,
) -> Generator[Batch, None, None]:
    """Yields a batch for each step from `start_step` on. `share_of` gives the arguments of `example` for its rows.

    It is a separate generator so that `training_batches` reports bad arguments at the call, not at the first batch.
    """
    import grain

    with _mapper(workers) as map_in_order:

        def batch(step: int) -> Batch:
            images, labels = zip(*map_in_order(lambda row: example(*row), share_of(step)), strict=True)
            return np.stack(images), np.array(labels, np.int32)

        # The workers share one batch at a time, so memory does not grow with their number.
        options = grain.ReadOptions(num_threads=1, prefetch_buffer_size=_PREFETCHED_BATCHES)
        batches = grain.MapDataset.range(start_step, _ENDLESS).map(batch)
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
