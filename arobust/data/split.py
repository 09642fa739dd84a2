"""What every data set is loaded into, whichever files it came from."""

import dataclasses
import hashlib
from typing import Literal, Protocol, runtime_checkable

import numpy as np

SplitName = Literal["train", "test"]


class Images(Protocol):
    """uint8 RGB images of shape (height, width, 3): one array, or something that reads them on demand."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> np.ndarray: ...


@runtime_checkable
class StoredImages(Images, Protocol):
    """Images in files, too many to decode just to pick some of them or to recognise them."""

    def take(self, indices: np.ndarray, /) -> Images: ...

    def signature(self) -> bytes: ...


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
        images: Images
        if isinstance(self.images, np.ndarray):
            images = self.images[indices]
        elif isinstance(self.images, StoredImages):
            images = self.images.take(indices)
        else:
            images = _Subset(self.images, indices)
        return dataclasses.replace(self, images=images, labels=self.labels[indices])

    def fingerprint(self) -> str:
        """The SHA-256 of labels, image sizes and pixels, in order. Runs store it, so it must not change.

        For images in files, their signature stands in for sizes and pixels.
        """
        digest = hashlib.sha256(self.labels.astype("<i4").tobytes())
        if isinstance(self.images, StoredImages):
            digest.update(self.images.signature())
            return digest.hexdigest()
        for index in range(len(self)):
            image = self.images[index]
            digest.update(b"%dx%d" % image.shape[:2])
            digest.update(image.tobytes())
        return digest.hexdigest()


def size_notes(title: str, split: SplitName, examples: int, official: int) -> tuple[str, ...]:
    """A note if a published data set's split has another number of examples than it should."""
    if examples == official:
        return ()
    return (f"This {title} {split} split has {examples:,} images, not the official {official:,}.",)


@dataclasses.dataclass(frozen=True, eq=False)
class _Subset:
    """Some of `images`, still read on demand."""

    images: Images
    indices: np.ndarray

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> np.ndarray:
        return self.images[int(self.indices[index])]
