"""Keeps adversarial images losslessly on disk, so that memory does not grow with the test set."""

import io
import math
import os
import tempfile
import weakref
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import numpy as np

from arobust.errors import UserError


class ImageStore:
    """A `.npy` file that grows by one float32 image at a time, and a file of those images' compressed parameters.

    Nothing is overwritten, so that a kill cannot spoil what was committed: an example's last image is its only one.

    Attributes:
        added: The test-set index of each image, in the order of the file.
        parameter_ends: Where in their file each image's parameters end, if the threat has any.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        path: Path | None = None,
        most_bytes: float = math.inf,
        added: Sequence[int] = (),
        parameter_ends: Sequence[int] = (),
    ) -> None:
        """Creates the store, or reopens that of an interrupted evaluation and cuts off what was not committed.

        Without a `path` it is temporary. Further examples are dropped if they would take it past `most_bytes`.
        """
        self.added, self.parameter_ends = list(added), list(parameter_ends)
        self._places = {example: place for place, example in enumerate(self.added)}
        self._shape, self._path, self._most_bytes = tuple(shape), path, most_bytes
        self._image_bytes, self._file = 4 * math.prod(shape), self._open(path)
        self._parameter_file: IO[bytes] | None = None  # opened on first use
        self._write_header()
        self._cut(self._file, self._end)

    @property
    def examples(self) -> list[int]:
        """The examples that have an image, in ascending order."""
        return sorted(self._places)

    def add(self, example: int, image: np.ndarray, parameters: np.ndarray | None = None) -> None:
        """Stores an example's image in place of any earlier one, unless it has none and the store is full."""
        packed = io.BytesIO()
        if parameters is not None:
            np.save(packed, parameters)
        packed_bytes, used = zlib.compress(packed.getvalue(), 1) * (parameters is not None), self._parameter_bytes
        needed = (len(self._places) + 1) * self._image_bytes + used + len(packed_bytes)
        if example not in self._places and needed > self._most_bytes:
            return
        if packed_bytes:
            self._parameters().seek(used)
            self.parameter_ends.append(used + self._parameters().write(packed_bytes))
        self._file.seek(self._end)
        self._file.write(image.astype("<f4").tobytes())
        self._places[int(example)] = len(self.added)
        self.added.append(int(example))

    def commit(self) -> None:
        """Makes the file a valid `.npy` of all the images so far, and waits until everything is on the disk."""
        self._write_header()
        for file in filter(None, (self._file, self._parameter_file)):
            file.flush()
            if self._path:
                os.fsync(file.fileno())

    def __getitem__(self, example: int) -> np.ndarray:
        self._file.seek(self._start + self._places[example] * self._image_bytes)
        return np.frombuffer(self._file.read(self._image_bytes), "<f4").reshape(self._shape)

    def read(self) -> np.ndarray:
        """Returns all the images, in the order of `examples`."""
        return np.array([self[example] for example in self.examples], np.float32).reshape(-1, *self._shape)

    def read_parameters(self, example: int) -> np.ndarray:
        place = self._places[example]
        start = self._parameters().seek(self.parameter_ends[place - 1] if place else 0)
        return np.load(io.BytesIO(zlib.decompress(self._parameters().read(self.parameter_ends[place] - start))))

    def write_sorted(self, path: Path) -> None:
        """Writes the images in the order of `examples`, which does not depend on the order in which they broke."""
        copy = ImageStore(self._shape, path)
        for example in self.examples:
            copy.add(example, self[example])
        copy.commit()

    @property
    def _end(self) -> int:
        return self._start + len(self.added) * self._image_bytes

    @property
    def _parameter_bytes(self) -> int:
        return self.parameter_ends[-1] if self.parameter_ends else 0

    def _parameters(self) -> IO[bytes]:
        if self._parameter_file is None:
            self._parameter_file = self._open(self._path and self._path.with_suffix(".parameters"))
            self._cut(self._parameter_file, self._parameter_bytes)
        return self._parameter_file

    def _open(self, path: Path | None) -> IO[bytes]:
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
        file: IO[bytes] = path.open("r+b") if path else tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def _cut(self, file: IO[bytes], size: int) -> None:
        if file.seek(0, os.SEEK_END) < size:
            raise UserError(f"{file.name} has lost images. Remove that evaluation's folder to run it afresh.")
        file.truncate(size)

    def _write_header(self) -> None:
        # NumPy pads the header so that the first dimension can grow in place.
        self._file.seek(0)
        header = {"descr": "<f4", "fortran_order": False, "shape": (len(self.added), *self._shape)}
        np.lib.format.write_array_header_1_0(self._file, header)
        self._start = self._file.tell()
