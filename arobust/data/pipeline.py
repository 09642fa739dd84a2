"""From a split to what a model sees: augmented training batches, and the plain view for evaluation."""

import contextlib
import sys
from collections.abc import Generator
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from arobust.data.augmentation import AUGMENTATIONS
from arobust.data.split import Split
from arobust.errors import UserError, unknown

Batch = tuple[np.ndarray, np.ndarray]

_PREFETCHED_BATCHES = 4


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
) -> Generator[Batch, None, None]:
    """Endless batches of uint8 NHWC images and int32 labels, prefetched until the generator is closed.

    The passes over `split`, each in a new order, form one stream that is cut into batches of `batch_size`, so
    a batch can span passes. Batch k depends on `seed` and k alone. Each process gets its contiguous share.
    """
    import grain

    for name in augmentation:
        if name not in AUGMENTATIONS:
            raise unknown("augmentation", name, AUGMENTATIONS)
    if not 0 <= process_index < process_count:
        raise ValueError(f"There is no process {process_index} among {process_count}.")
    if batch_size <= 0 or batch_size % process_count:
        raise UserError(
            f"The batch size {batch_size} is not a positive multiple of {process_count} processes."
        )
    share = batch_size // process_count

    def example(index: int, rng: np.random.Generator) -> tuple[np.ndarray, np.int32]:
        image = _resize(split.images[index], image_size)
        for name in augmentation:
            image = AUGMENTATIONS[name](image, rng)
        return image, split.labels[index]

    # Random draws belong to a position in this stream, so sharding and resuming cannot change them.
    examples = grain.MapDataset.range(len(split)).seed(seed).shuffle().repeat().random_map(example)

    def batch(step: int) -> Batch:
        start = step * batch_size + process_index * share
        images, labels = zip(*(examples[position] for position in range(start, start + share)), strict=True)
        return np.stack(images), np.array(labels, np.int32)

    batches = grain.MapDataset.range(start_step, sys.maxsize // batch_size).map(batch)
    # Work on small images holds the GIL, so more threads would only compete with the training loop.
    options = grain.ReadOptions(num_threads=1, prefetch_buffer_size=_PREFETCHED_BATCHES)
    return _stream(batches.to_iter_dataset(options))


def _stream(batches: Any) -> Generator[Batch, None, None]:
    """Kept apart so that `training_batches` reports bad arguments at the call, not at the first batch."""
    with contextlib.closing(iter(batches)) as iterator:
        yield from iterator


class EvaluationImages:
    """A split's images as float32 in [0, 1], indexed like an NHWC array but converted only when asked for."""

    dtype = np.dtype(np.float32)

    def __init__(self, split: Split, image_size: int) -> None:
        self._images = split.images
        self.shape = (len(split), image_size, image_size, 3)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: int | slice | np.ndarray) -> np.ndarray:
        rows = np.arange(len(self))[index]
        pixels = np.empty((rows.size, *self.shape[1:]), np.uint8)
        for slot, row in enumerate(rows.ravel().tolist()):
            pixels[slot] = _resize(self._images[row], self.shape[1])
        return pixels.reshape(rows.shape + self.shape[1:]) / np.float32(255)


def _resize(image: np.ndarray, size: int) -> np.ndarray:
    """The central square, scaled to `size`."""
    if image.shape[:2] == (size, size):
        return image
    return np.asarray(ImageOps.fit(Image.fromarray(image), (size, size), Image.Resampling.BILINEAR))
