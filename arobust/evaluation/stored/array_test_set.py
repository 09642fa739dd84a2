"""Wraps the arrays that were passed to `evaluate`, so that they can be used as a run's test set."""

import functools
import hashlib
from typing import Any, Self

import numpy as np

from arobust.data import Split

_CHUNK = 64


class ArrayTestSet:
    """Holds float images and their labels, with the part of `data.Split`'s interface that evaluating a run uses."""

    warnings: tuple[str, ...] = ()
    is_official = False

    def __init__(self, images: Any, labels: np.ndarray) -> None:
        self.images, self.labels = images, labels

    def __len__(self) -> int:
        return len(self.labels)

    def first(self, n: int) -> Self:
        return self if not 0 < n < len(self) else type(self)(self.images[:n], self.labels[:n])

    def fingerprint(self) -> str:
        """Returns a SHA-256 of the labels and pixels. For 8-bit images it equals that of a `Split` of them."""
        return self._sha256

    full_fingerprint = fingerprint

    @functools.cached_property
    def _sha256(self) -> str:
        digest = hashlib.sha256(self.labels.astype("<i4").tobytes())
        for start in range(0, len(self), _CHUNK):
            for image in np.asarray(self.images[start : start + _CHUNK], np.float32):
                levels = np.rint(255 * image).astype(np.uint8)
                digest.update(b"%dx%d" % image.shape[:2])
                digest.update((levels if np.array_equal(levels / np.float32(255), image) else image).tobytes())
        return digest.hexdigest()


TestSet = Split | ArrayTestSet
