"""Indexes images that stay on disk, in folders, archives or TFDS shards, at some 50 bytes of memory for each."""

import dataclasses
import hashlib
import os
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from arobust.data.formats import class_order, image_decoding
from arobust.data.split import Note, Split, evenly_spaced, some_of
from arobust.errors import UserError

# Runs store fingerprints, so these two must not change.
_SIZED_FILES = 50_000
_HASHED_FILES = 500
_SPOT_CHECKED_FILES = 1_000

# Opens an image's bytes, given its container and its row of the index.
Opener = Callable[[Path, np.void], BinaryIO]


def index_rows(container: int, rows: Iterable[tuple[str, str, int, int]]) -> np.ndarray:
    """Builds the index rows of the images in container number `container`.

    Each of `rows` is an image's class, file name, position in the container and size in bytes (-1 if not known).
    """
    encoded: list[tuple[Any, ...]] = [
        (container, os.fsencode(group), os.fsencode(name), *place) for group, name, *place in rows
    ]
    group, name = (f"S{max([1, *(len(row[column]) for row in encoded)])}" for column in (1, 2))
    return np.array(
        encoded, [("container", "i4"), ("class", group), ("name", name), ("position", "i8"), ("size", "i8")]
    )


def canonical(name: str | bytes) -> str:
    """Returns `name` in Unicode's composed form, since macOS and Linux store accents differently."""
    return unicodedata.normalize("NFC", os.fsdecode(name))


@dataclasses.dataclass(frozen=True, eq=False)
class StreamedImages:
    """Reads and decodes images on demand, from any number of threads.

    `containers` are the folders, archives or shards that hold them, and `index` has a row for each (see `index_rows`).
    """

    containers: Sequence[Path]
    index: np.ndarray
    opener: Opener
    # What was left out while listing the images, for `Split.notes`.
    notes: tuple[Note, ...] = ()
    exif_rotation: bool = True

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, row: int) -> np.ndarray:
        with image_decoding.naming_errors(self.where(row)), self.open(row) as file:
            return image_decoding.decode(file, exif_rotation=self.exif_rotation)

    def open(self, row: int) -> BinaryIO:
        """Opens the encoded bytes of image number `row`."""
        return self.opener(self.containers[self.index[row]["container"]], self.index[row])

    def size(self, row: int) -> int:
        """Returns the number of encoded bytes of image number `row`, without reading them."""
        if (size := int(self.index[row]["size"])) >= 0:
            return size
        with image_decoding.naming_errors(path := self.where(row)):
            return path.stat().st_size

    def name(self, row: int) -> str:
        return os.fsdecode(self.index[row]["name"])

    def where(self, row: int) -> Path:
        """Returns a path that tells the user which image is meant, even inside an archive or shard."""
        entry = self.index[row]
        return self.containers[entry["container"]] / (self.name(row) or f"record {entry['position']}")

    def take(self, rows: np.ndarray) -> "StreamedImages":
        """Returns the images at `rows`, without reading any."""
        return dataclasses.replace(self, index=self.index[rows])

    def class_names(self) -> tuple[str, ...]:
        """Returns the classes that have images, in label order."""
        return class_order.in_order(map(canonical, np.unique(self.index["class"])))

    def labels(self, class_names: Sequence[str]) -> np.ndarray:
        """Returns the index in `class_names` of each image's class, or raises UserError if one is not among them."""
        numbers = {canonical(name): number for number, name in enumerate(class_names)}
        present, first_rows, inverse = np.unique(self.index["class"], return_index=True, return_inverse=True)
        for name, row in zip(map(canonical, present), first_rows, strict=True):
            if name not in numbers:
                raise UserError(
                    f"{self.where(row)} is of the class {name!r}, which is not a training class "
                    f"({some_of(class_names)}).\nCorrect the class's name, add training images for it, or remove it."
                )
        return np.array([numbers[canonical(name)] for name in present], np.int32)[inverse]

    def check(self, all_up_to: int) -> None:
        """Raises for an unreadable file. It looks at all if there are at most `all_up_to`, and else at a sample."""
        for row in evenly_spaced(len(self), all_up_to if len(self) <= all_up_to else _SPOT_CHECKED_FILES):
            with image_decoding.naming_errors(self.where(row)), self.open(row) as file:
                image_decoding.check(file)

    def digest(self, *, every_file: bool = False) -> bytes:
        """Hashes every file name, and the sizes and bytes of `every_file` or else of evenly spaced ones.

        The same files give the same hash in a folder, an archive or a TFDS directory.
        """
        digest = hashlib.sha256(b"\0".join(_canonical_names(self.index["name"]).tolist()))
        for row in evenly_spaced(len(self), len(self) if every_file else _SIZED_FILES):
            digest.update(b"\0%d" % self.size(row))
        for row in evenly_spaced(len(self), len(self) if every_file else _HASHED_FILES):
            with image_decoding.naming_errors(self.where(row)), self.open(row) as file:
                while chunk := file.read(2**20):
                    digest.update(chunk)
        if not self.exif_rotation:  # The same files may then give other pixels.
            digest.update(b"without EXIF rotation")
        return digest.digest()


def labelled(found: StreamedImages, class_names: Sequence[str]) -> Split:
    """Makes a split of `found` whose labels index `class_names`, sorted by label and then by file name."""
    labels = found.labels(class_names)
    order = np.lexsort((_canonical_names(found.index["name"]), labels))
    notes, is_ambiguous = found.notes + _order_notes(class_names), class_order.is_ambiguous(class_names)
    return Split(found.take(order), labels[order], tuple(class_names), notes, order_is_ambiguous=is_ambiguous)


def relabelled(data: Split, class_names: Sequence[str], chosen: class_order.ClassOrder | None = None) -> Split:
    """Returns `data` with its labels renumbered to index `class_names`, which are its own classes in another order.

    A split that `labelled` made is sorted again, and so equals what `labelled` makes of `class_names`.
    `chosen` is the order that the user asked for, if `class_names` follow from that.
    """
    numbers = {name: number for number, name in enumerate(class_names)}
    labels = np.array([numbers[name] for name in data.class_names], np.int32)[data.labels]
    images = data.images
    if isinstance(images, StreamedImages) and data.is_sorted_by_class:
        order = np.argsort(labels, kind="stable")
        images, labels = images.take(order), labels[order]
    notes = tuple(note for note in data.notes if note.kind != "class_order") + _order_notes(class_names, chosen)
    return dataclasses.replace(data, images=images, labels=labels, class_names=tuple(class_names), notes=notes)


def _order_notes(class_names: Sequence[str], chosen: class_order.ClassOrder | None = None) -> tuple[Note, ...]:
    return (Note("class_order", text),) if (text := class_order.warning(class_names, chosen)) else ()


def _canonical_names(names: np.ndarray) -> np.ndarray:
    if names.tobytes().isascii():
        return names
    return np.array([os.fsencode(canonical(name)) for name in names])
