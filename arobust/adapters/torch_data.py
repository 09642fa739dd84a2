"""Reads a PyTorch `Dataset` or `DataLoader` once, into a temporary file, since attacks come back to images often."""

import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from arobust.adapters import inputs, tensors
from arobust.errors import UserError

# How pixels are restored from the file: as torchvision's `ToTensor` and `ToDtype` make them of bytes, or as they are.
_FORMS: tuple[tuple[type, Callable[[np.ndarray], np.ndarray]], ...] = (
    (np.uint8, lambda levels: levels / np.float32(255)),
    (np.uint8, lambda levels: levels * np.float32(1 / 255)),
    (np.float32, lambda pixels: pixels),
)


class SpilledImages:
    """Keeps NHWC images on disk without loss, as bytes where they came from those. Indexing it gives float32."""

    dtype = np.dtype(np.float32)

    def __init__(self, image_shape: tuple[int, ...]) -> None:
        self._image_shape, self._places = image_shape, list[tuple[int, int]]()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self._places), *self._image_shape

    def __len__(self) -> int:
        return len(self._places)

    def append(self, image: np.ndarray) -> None:
        candidates: dict[type, np.ndarray] = {np.uint8: np.rint(255 * image).astype(np.uint8), np.float32: image}
        form = next(at for at, (kind, restore) in enumerate(_FORMS) if np.array_equal(restore(candidates[kind]), image))
        self._places.append((self._file.seek(0, 2), form))
        self._file.write(candidates[_FORMS[form][0]].tobytes())

    def __getitem__(self, index: np.ndarray | slice) -> np.ndarray:
        images = np.empty((len(examples := np.arange(len(self))[index]), *self._image_shape), np.float32)
        for image, (start, form) in zip(images, (self._places[example] for example in examples), strict=True):
            kind, restore = _FORMS[form]
            self._file.seek(start)
            self._file.readinto(stored := np.empty(self._image_shape, kind))  # type: ignore[arg-type]
            image[...] = restore(stored)
        return images


def is_data(images: object) -> bool:
    data = sys.modules.get("torch.utils.data")
    return data is not None and isinstance(images, data.Dataset | data.DataLoader)


def read(data: Any, given_labels: Any) -> tuple[SpilledImages, np.ndarray, Callable[[np.ndarray], Any]]:
    """Returns the images, the labels, and a function that turns an NHWC array into the form of the data's images."""
    kind, images, labels = "DataLoader" if hasattr(data, "collate_fn") else "Dataset", None, []
    with sys.modules["torch"].random.fork_rng(devices=[]):  # A loader draws a seed.
        for batch, its_labels in _batches(data, kind):
            pixels, as_given = tensors.channels_last(batch)
            inputs.check_layout(pixels, its_labels := inputs.flat_labels(np.asarray(tensors.to_numpy(its_labels))))
            inputs.check_pixels(pixels)
            images = SpilledImages(pixels.shape[1:]) if images is None else images
            if pixels.shape[1:] != images.shape[1:]:
                raise UserError(
                    f"The {kind} has images of the shapes {images.shape[1:]} and {pixels.shape[1:]}.\n"
                    "Resize and crop them in its transform."
                )
            for image in pixels.astype(np.float32):
                images.append(image)
            labels.append(its_labels)
    if images is None:
        raise UserError(f"The {kind} is empty.")
    if given_labels is not None and not np.array_equal(tensors.to_numpy(given_labels), np.concatenate(labels)):
        raise UserError(f"The {kind} has labels of its own, which are not those that were given. Leave `labels` out.")
    return images, np.concatenate(labels), as_given


def _batches(data: Any, kind: str) -> Iterator[tuple[Any, Any]]:
    """Yields batches of images and labels. A shuffled loader's come in its data set's order, so that results repeat."""
    library = sys.modules["torch.utils.data"]
    is_loader = isinstance(data, library.DataLoader)
    if is_loader and type(data.sampler) is library.RandomSampler and len(data.sampler) == len(data.dataset):
        same = {name: getattr(data, name) for name in ("batch_size", "num_workers", "collate_fn", "worker_init_fn")}
        data = library.DataLoader(data.dataset, **same)
    is_sized = not is_loader and not isinstance(data, library.IterableDataset)
    for item in (data[index] for index in range(len(data))) if is_sized else data:
        image, label = item[:2] if isinstance(item, list | tuple) and len(item) > 1 else (None, None)
        if not hasattr(image, "shape"):
            raise UserError(
                f"The {kind} must give pairs of an image tensor and a label, and gives a "
                f"{type(item if image is None else image).__name__}.\nEnd its transform with ToTensor(), and return "
                "(image, label)."
            )
        is_batched = is_loader and data.batch_sampler is not None
        yield (image, label) if is_batched or image.ndim == 4 else (image[None], [tensors.to_numpy(label)])
