"""Turns a split into what a model sees: augmented batches for training, and plain images for evaluation."""

import functools
import itertools
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from arobust.data import workers as input_workers
from arobust.data.formats.extra_npz import ExtraImages
from arobust.data.split import Split
from arobust.data.transforms.augmentation import steps_for
from arobust.data.transforms.resize_and_crop import Interpolation, central_square
from arobust.runtime.tuning import usable_cores

Batch = tuple[np.ndarray, np.ndarray]
Example = tuple[np.ndarray, int]

_ENDLESS = 2**40
_MOST_THREADS = 16  # Pillow decodes and resizes in parallel, but the rest of the work holds the interpreter lock.
_MOST_KEPT_BYTES = 2 * 2**30  # of decoded test images: 14,000 at 224 px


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
    feeds_accelerator: bool = False,
    extra: ExtraImages | None = None,
    extra_per_batch: int = 0,
    interpolation: Interpolation = "bilinear",
) -> Generator[Batch, None, None]:
    """Returns endless batches of uint8 NHWC images and int32 labels, prefetched until the generator is closed.

    The passes over `split`, each in a new order, form one stream that is cut into batches of `batch_size`, so a batch
    can span passes. Batch k depends on `seed` and k alone. Each process gets its contiguous share. `workers` processes
    read and augment the images; None chooses their number, more if it `feeds_accelerator`. `extra_per_batch` images of
    each batch are instead drawn from `extra`, with replacement.
    """
    import grain

    steps = steps_for(augmentation, image_size, interpolation)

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

    def share_of(step: int) -> list[int]:
        # Shuffled, so that each device and accumulation step gets images of both kinds.
        order = np.random.default_rng([seed, step]).permutation(batch_size) if extra else np.arange(batch_size)
        return order.reshape(process_count, -1)[process_index].tolist()

    def batch(step: int) -> Batch:
        images, labels = zip(*(example(step, place) for place in share_of(step)), strict=True)
        return np.stack(images), np.array(labels, np.int32)

    count = workers or input_workers.choose_count(len(split), image_size, feeds_accelerator=feeds_accelerator)
    return input_workers.stream(batch, range(start_step, _ENDLESS), count)


class EvaluationImages:
    """Presents a split's images as a float32 NHWC array in [0, 1], converting only those that are indexed.

    The short side is resized to `image_size / crop_fraction`, and the central `image_size` square is used. With
    `keeps`, an image is decoded only once, though each attack reads it again.
    """

    dtype = np.dtype(np.float32)

    def __init__(
        self,
        split: Split,
        image_size: int,
        crop_fraction: float = 1.0,
        *,
        interpolation: Interpolation = "bilinear",
        keeps: bool = True,
    ) -> None:
        self._images, self._unrounded = split.images, split.unrounded
        self._square = functools.partial(
            central_square, size=image_size, crop_fraction=crop_fraction, interpolation=interpolation
        )
        self.shape = (len(split), image_size, image_size, 3)
        self._is_in_memory = isinstance(split.images, np.ndarray) and split.images.shape == self.shape
        self._kept: dict[int, np.ndarray] = {}
        self._most_kept = 0 if self._is_in_memory or not keeps else _MOST_KEPT_BYTES // (3 * image_size**2)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: int | slice | np.ndarray) -> np.ndarray:
        if self._unrounded is None:
            return self.as_bytes(index) / np.float32(255)
        rows = np.arange(len(self))[index]
        pixels = [self._square(self._unrounded[row]) for row in rows.flat]
        return np.array(pixels, np.float32).reshape(rows.shape + self.shape[1:])

    def as_bytes(self, index: int | slice | np.ndarray) -> np.ndarray:
        """Returns the same images in uint8."""
        rows = np.arange(len(self))[index]
        wanted = rows.ravel().tolist()
        missing = list({row: None for row in wanted if row not in self._kept})
        if self._is_in_memory or len(missing) < 2:
            decoded = dict(zip(missing, map(self._view, missing), strict=True))
        else:
            with ThreadPoolExecutor(min(usable_cores(), _MOST_THREADS)) as pool:
                decoded = dict(zip(missing, pool.map(self._view, missing), strict=True))
        # Nothing is evicted: attacks read the images in order, so a least-recently-used cache would never hit.
        self._kept.update(itertools.islice(decoded.items(), self._most_kept - len(self._kept)))
        pixels = [decoded[row] if row in decoded else self._kept[row] for row in wanted]
        return np.array(pixels, np.uint8).reshape(rows.shape + self.shape[1:])

    def _view(self, row: int) -> np.ndarray:
        return np.ascontiguousarray(self._square(self._images[row]))
