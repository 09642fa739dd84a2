"""What every data set is loaded into, whichever files it came from."""

import dataclasses
import hashlib
from typing import Literal, Protocol

import numpy as np

SplitName = Literal["train", "test"]


class Images(Protocol):
    """uint8 RGB images of shape (height, width, 3): one array, or something that reads them on demand."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> np.ndarray: ...


@dataclasses.dataclass(frozen=True, eq=False)
class Split:
    """Labelled images in their publisher's order.

    `labels` are int32 indices into `class_names`. `notes` are the ways in which this is not the official
    data, to be shown as warnings and stored with the run.
    """

    images: Images
    labels: np.ndarray
    class_names: tuple[str, ...]
    notes: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.labels)

    def first(self, n: int) -> "Split":
        """The first `n` examples, or all for 0. If they are sorted by class, the first few of each class."""
        if n < 0:
            raise ValueError(f"Cannot take the first {n} examples.")
        if n == 0 or n >= len(self):
            return self
        indices = np.arange(n)
        if np.all(self.labels[:-1] <= self.labels[1:]):
            rank_in_class = np.arange(len(self)) - np.searchsorted(self.labels, self.labels)
            indices = np.sort(np.argsort(rank_in_class, kind="stable")[:n])
        images = (
            self.images[indices] if isinstance(self.images, np.ndarray) else _Subset(self.images, indices)
        )
        return dataclasses.replace(self, images=images, labels=self.labels[indices])

    def fingerprint(self) -> str:
        """The SHA-256 of labels, image sizes and pixels, in order. Runs store it, so it must not change."""
        digest = hashlib.sha256(self.labels.astype("<i4").tobytes())
        for index in range(len(self)):
            image = self.images[index]
            digest.update(b"%dx%d" % image.shape[:2])
            digest.update(image.tobytes())
        return digest.hexdigest()


@dataclasses.dataclass(frozen=True, eq=False)
class _Subset:
    """Some of `images`, still read on demand."""

    images: Images
    indices: np.ndarray

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> np.ndarray:
        return self.images[int(self.indices[index])]
