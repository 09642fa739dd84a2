"""Keeps adversarial images losslessly on disk, so that memory does not grow with the test set."""

import math
import os
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Self

import numpy as np

from arobust.errors import UserError


class ImageStore:
    """A `.npy` file that grows by one float32 image at a time. Make one with `ImageStore.open`.

    Attributes:
        examples: The test-set index of each stored image, in the order of the file.
    """

    def __init__(
        self, file: IO[bytes], shape: tuple[int, ...], examples: Sequence[int], *, most_bytes: float, lasts: bool
    ) -> None:
        self.examples, self._file, self._shape, self._lasts = list(examples), file, tuple(shape), lasts
        self._image_bytes = 4 * math.prod(shape)
        self._capacity = most_bytes / self._image_bytes
        self._start = 0  # where the first image lies, which is known once the header is written

    @classmethod
    def open(
        cls,
        shape: tuple[int, ...],
        path: Path | None = None,
        most_bytes: float = math.inf,
        examples: Sequence[int] = (),
    ) -> Self:
        """Creates the file, or reopens that of an interrupted evaluation.

        Args:
            shape: The shape of one image.
            path: Where the file lies. Without a path it is temporary.
            most_bytes: Images that would take the file past this size are dropped.
            examples: The examples whose images were already committed to the file. Any later images are cut off.
        """
        file: IO[bytes]
        if path is None:
            file = tempfile.TemporaryFile()  # noqa: SIM115
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
            file = path.open("r+b")
        store = cls(file, shape, examples, most_bytes=most_bytes, lasts=path is not None)
        weakref.finalize(store, file.close)
        store._write_header()
        if file.seek(0, os.SEEK_END) < store._end:
            raise UserError(f"{path} has lost images. Remove that evaluation's folder to run it afresh.")
        file.truncate(store._end)
        return store

    @property
    def _end(self) -> int:
        return self._start + len(self.examples) * self._image_bytes

    def add(self, example: int, image: np.ndarray) -> None:
        """Appends an example's image, unless the file is full."""
        if len(self.examples) + 1 <= self._capacity:
            self._file.seek(self._end)
            self._file.write(image.astype("<f4").tobytes())
            self.examples.append(int(example))

    def commit(self) -> None:
        """Makes the file a valid `.npy` of all the images so far, and waits until it is on the disk."""
        self._write_header()
        self._file.flush()
        if self._lasts:
            os.fsync(self._file.fileno())

    def __getitem__(self, place: int) -> np.ndarray:
        """Returns the image at that place in the file, which is that of `examples[place]`."""
        self._file.seek(self._start + place * self._image_bytes)
        return np.frombuffer(self._file.read(self._image_bytes), "<f4").reshape(self._shape)

    def read(self) -> np.ndarray:
        """Returns all the images, in the order of `examples`."""
        self._file.seek(self._start)
        return np.frombuffer(self._file.read(), "<f4").reshape(-1, *self._shape)

    def sorted_copy(self, path: Path) -> "ImageStore":
        """Writes a copy that is sorted by example, and so does not depend on the order in which they were broken."""
        copy = ImageStore.open(self._shape, path)
        for place in np.argsort(self.examples):
            copy.add(self.examples[place], self[place])
        copy.commit()
        return copy

    def _write_header(self) -> None:
        # NumPy pads the header so that the first dimension can grow in place.
        self._file.seek(0)
        header = {"descr": "<f4", "fortran_order": False, "shape": (len(self.examples), *self._shape)}
        np.lib.format.write_array_header_1_0(self._file, header)
        self._start = self._file.tell()
