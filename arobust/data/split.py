"""Defines `Split`, the labelled images that every data set is loaded into, whichever files they came from."""

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol, runtime_checkable

import numpy as np

from arobust.errors import UserError

SplitName = Literal["train", "test"]


class Note(NamedTuple):
    """A sentence about something suspect or unofficial in the data, and the `kind` by which code can find it.

    A note with a `refusal` is about data that is unfit for a new run. `load_split` raises that message instead.
    """

    kind: Literal["size", "unofficial", "class_order", "left_out", "content", "resizing"]
    text: str
    refusal: str = ""


class Images(Protocol):
    """A sequence of uint8 RGB images of shape (height, width, 3). It may be an array, or read them on demand."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> np.ndarray: ...


@runtime_checkable
class ImagesOnDisk(Images, Protocol):
    """Images that stay in files, and that can be subset and hashed without being decoded."""

    def take(self, indices: np.ndarray, /) -> Images: ...

    def digest(self, *, every_file: bool = False) -> bytes: ...


@dataclasses.dataclass(frozen=True, eq=False)
class Split:
    """The training or the test images of a data set, with their labels.

    Attributes:
        labels: int32 indices into `class_names`.
        is_listed: Whether a user's list chose the images' order.
        is_official: Whether the images are from a published split, and nothing suggests that it was altered.
        order_is_ambiguous: Whether the classes are folders whose names sort differently as numbers and as text.
        unrounded: The float32 pixels of test images that were saved with more than the 8 bits of `images`.
    """

    images: Images
    labels: np.ndarray
    class_names: tuple[str, ...]
    notes: tuple[Note, ...] = ()
    is_listed: bool = False
    is_official: bool = False
    order_is_ambiguous: bool = False
    unrounded: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def warnings(self) -> tuple[str, ...]:
        """The texts of the notes, which are shown to the user and stored with the run."""
        return tuple(note.text for note in self.notes)

    def with_notes(self, *notes: Note) -> "Split":
        """Returns this split with those of `notes` added that it does not have yet."""
        return dataclasses.replace(self, notes=tuple(dict.fromkeys((*self.notes, *notes))))

    @property
    def is_sorted_by_class(self) -> bool:
        """Whether each class's examples come together, though no list asked for that order."""
        return not self.is_listed and bool(np.all(self.labels[:-1] <= self.labels[1:]))

    def first(self, n: int) -> "Split":
        """Returns the first `n` examples, or all for 0. One that `is_sorted_by_class` gives the first few of each."""
        if n < 0:
            raise ValueError(f"Cannot take the first {n} examples.")
        if n == 0 or n >= len(self):
            return self
        indices = np.arange(n)
        if self.is_sorted_by_class:
            rank_in_class = np.arange(len(self)) - np.searchsorted(self.labels, self.labels)
            indices = np.sort(np.argsort(rank_in_class, kind="stable")[:n])
        return self.take(indices)

    def hold_out(self, n: int) -> tuple["Split", "Split | None"]:
        """Returns all but `n` examples, and those `n`, or None for 0. They are scattered, and the same in every run."""
        if n >= len(self):
            raise UserError(f"data.validation_examples is {n:,}, but there are only {len(self):,} training images.")
        if not n:
            return self, None
        order = np.random.RandomState(0).permutation(len(self))  # NumPy promises that these numbers never change.
        return self.take(np.sort(order[n:])), self.take(np.sort(order[:n]))

    def take(self, indices: np.ndarray) -> "Split":
        """Returns these examples, in this order."""
        images: Images
        if isinstance(self.images, np.ndarray):
            images = self.images[indices]
        elif isinstance(self.images, ImagesOnDisk):
            images = self.images.take(indices)
        else:
            images = _Subset(self.images, indices)
        unrounded = None if self.unrounded is None else self.unrounded[indices]
        return dataclasses.replace(self, images=images, labels=self.labels[indices], unrounded=unrounded)

    def fingerprint(self) -> str:
        """Returns the SHA-256 of the labels, image sizes and pixels. Runs store it, so its definition must not change.

        For images in files, it covers the file names and a sample of the files instead of the pixels.
        """
        digest = hashlib.sha256(self.labels.astype("<i4").tobytes())
        if isinstance(self.images, ImagesOnDisk):
            digest.update(self.images.digest())
            return digest.hexdigest()
        for index in range(len(self)):
            image = (self.images if self.unrounded is None else self.unrounded)[index]
            digest.update(b"%dx%d" % image.shape[:2])
            digest.update(image.tobytes())
        return digest.hexdigest()

    def full_fingerprint(self) -> str:
        """Returns a SHA-256 that changes with any label or image. For images in memory it equals `fingerprint`.

        For images in files it reads every byte, so it is meant for the test images that are about to be evaluated.
        """
        if not isinstance(self.images, ImagesOnDisk):
            return self.fingerprint()
        return hashlib.sha256(self.labels.astype("<i4").tobytes() + self.images.digest(every_file=True)).hexdigest()


def evenly_spaced(length: int, most: int) -> list[int]:
    """Returns up to `most` indices spread evenly over `range(length)`. Fingerprints depend on the exact choice."""
    count = min(most, length)
    return [step * length // count for step in range(count)]


def some_of(names: Sequence[object]) -> str:
    """Lists the first few of `names` for a message, and says how many more there are."""
    shown = 5
    return ", ".join(map(str, names[:shown])) + (f" and {len(names) - shown:,} more" if len(names) > shown else "")


def size_notes(title: str, split: SplitName, examples: int, official: int) -> list[Note]:
    """Returns a note if a split of a published data set does not have the official number of examples."""
    text = f"This {title} {split} split has {examples:,} images, not the official {official:,}."
    return [Note("size", text)] if examples != official else []


@dataclasses.dataclass(frozen=True, eq=False)
class _Subset:
    """The images at `indices` of another sequence, which are still read on demand."""

    images: Images
    indices: np.ndarray

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> np.ndarray:
        return self.images[int(self.indices[index])]
