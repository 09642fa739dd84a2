"""Adversarial images, kept losslessly on disk so that memory does not grow with the test set."""

import math
import os
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from arobust.errors import UserError


class ImageStore:
    """A `.npy` file that grows, one float32 image at a time. Without a path it is temporary.

    `examples` are those whose images an interrupted evaluation had already committed to the file.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        path: Path | None = None,
        most_bytes: float = math.inf,
        examples: Sequence[int] = (),
    ) -> None:
        self.examples, self._shape, self._lasts = list(examples), tuple(shape), path is not None
        self._image_bytes = 4 * math.prod(shape)
        self._capacity = most_bytes / self._image_bytes
        if path is None:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
            self._file = path.open("r+b")
        weakref.finalize(self, self._file.close)
        self._start = self._write_header()
        if self._file.seek(0, os.SEEK_END) < self._end:
            raise UserError(f"{path} has lost images. Remove that evaluation's folder to run it afresh.")
        self._file.truncate(self._end)

    @property
    def _end(self) -> int:
        return self._start + len(self.examples) * self._image_bytes

    def add(self, example: int, image: np.ndarray) -> None:
        if len(self.examples) + 1 <= self._capacity:
            self._file.seek(self._end)
            self._file.write(image.astype("<f4").tobytes())
            self.examples.append(int(example))

    def commit(self) -> None:
        self._write_header()
        self._file.flush()
        if self._lasts:
            os.fsync(self._file.fileno())

    def __getitem__(self, place: int) -> np.ndarray:
        self._file.seek(self._start + place * self._image_bytes)
        return np.frombuffer(self._file.read(self._image_bytes), "<f4").reshape(self._shape)

    def read(self) -> np.ndarray:
        """The images of `examples`, in that order."""
        self._file.seek(self._start)
        return np.frombuffer(self._file.read(), "<f4").reshape(-1, *self._shape)

    def sorted_copy(self, path: Path) -> "ImageStore":
        """By example, so that the file does not depend on the order in which they fell."""
        copy = ImageStore(self._shape, path)
        for place in np.argsort(self.examples):
            copy.add(self.examples[place], self[place])
        copy.commit()
        return copy

    def _write_header(self) -> int:
        # NumPy pads the header so that the first dimension can grow in place.
        self._file.seek(0)
        header = {"descr": "<f4", "fortran_order": False, "shape": (len(self.examples), *self._shape)}
        np.lib.format.write_array_header_1_0(self._file, header)
        return self._file.tell()
