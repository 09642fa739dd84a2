"""Adversarial images, kept losslessly on disk so that memory does not grow with the test set."""

import tempfile
import weakref

import numpy as np


class ImageStore:
    def __init__(self, image_shape: tuple[int, ...]) -> None:
        self.examples: list[int] = []
        self._shape = image_shape
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def add(self, example: int, image: np.ndarray) -> None:
        self._file.write(image.astype("<f4").tobytes())
        self.examples.append(int(example))

    def read(self) -> np.ndarray:
        """The images of `examples`, in that order."""
        if not self.examples:
            return np.empty((0, *self._shape), np.float32)
        self._file.flush()
        return np.fromfile(self._file, "<f4", offset=-self._file.tell()).reshape(-1, *self._shape)
