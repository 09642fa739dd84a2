"""Refuses test images that a network would be trained on. Only exact copies are found, not resized or edited ones."""

import itertools
from collections.abc import Hashable, Iterable

import numpy as np

from arobust.data.formats import image_decoding
from arobust.data.formats.extra_npz import ExtraImages
from arobust.data.formats.image_index import StreamedImages
from arobust.data.split import Images, Split, evenly_spaced
from arobust.errors import UserError

# Collected data has a few duplicates of its own. One image, or this share of the test set, is let through.
_TOLERATED_SHARE = 0.01
# Bounds on the work, for what is not in memory.
_READ_FILES = 5_000
_SIZED_FILES = 250_000
_EXTRA_BYTES = 3 * 2**30  # a million images of 32 px
_SAMPLE_FOR_SHAPES = 30


def check_no_overlap(test: Split, train: Split | None, extra: ExtraImages | None = None) -> None:
    """Raises UserError if more than 1% of the test images, and more than one, are training or extra images.

    Images in memory are all compared. Of images in files, 5,000 test files are compared with 250,000 training files,
    and of the extra images 3 GiB, each evenly spaced. Two official splits are not compared with each other.
    """
    if train is not None and not (test.is_official and train.is_official):
        if isinstance(test.images, StreamedImages) and isinstance(train.images, StreamedImages):
            keys = _file_keys(test.images, train.images)
        else:
            keys = _pixel_keys(test.images), _pixel_keys(train.images)
        _refuse_shared(test.images, *keys, "training images", "Remove them from one of the two splits in data.dir.")
    if extra is not None:
        # The shapes come first, so that photographs are not decoded to be compared with arrays of another size.
        shapes = {test.images[row].shape for row in evenly_spaced(len(test), _SAMPLE_FOR_SHAPES)}
        if shapes & extra.shapes:
            others = map(_pixel_key, extra.sample(_EXTRA_BYTES))
            _refuse_shared(
                test.images, _pixel_keys(test.images), others, "extra images", "Remove them from data.extra."
            )


def _refuse_shared(images: Images, test: list[Hashable], others: Iterable[Hashable], what: str, cure: str) -> None:
    in_both = set(test).intersection(others)
    shared = [row for row, key in zip(evenly_spaced(len(images), len(test)), test, strict=True) if key in in_both]
    # Images of one colour, such as blank frames, are equal by chance.
    telling = (row for row in shared if np.ptp(images[row], axis=(0, 1)).any())
    tolerated = int(max(1, _TOLERATED_SHARE * len(test)))
    if len(shared) > tolerated and list(itertools.islice(telling, tolerated, tolerated + 1)):
        raise UserError(
            f"{len(shared):,} of the {len(test):,} test images that were compared are among the {what}, "
            f"so the test accuracy would be too high.\n{cure}"
        )


def _pixel_key(image: np.ndarray) -> Hashable:
    return image.shape, hash(image.tobytes())


def _pixel_keys(images: Images) -> list[Hashable]:
    rows = evenly_spaced(len(images), len(images) if isinstance(images, np.ndarray) else _READ_FILES)
    return [_pixel_key(images[row]) for row in rows]


def _file_keys(test: StreamedImages, train: StreamedImages) -> tuple[list[Hashable], list[Hashable]]:
    """Returns hashes of the test files, and of the training files that have the size of one. Nothing is decoded."""
    rows = evenly_spaced(len(test), _READ_FILES)
    sizes = set(map(test.size, rows))
    candidates = [row for row in evenly_spaced(len(train), _SIZED_FILES) if train.size(row) in sizes]
    return [_file_key(test, row) for row in rows], [_file_key(train, row) for row in candidates]


def _file_key(images: StreamedImages, row: int) -> Hashable:
    with image_decoding.naming_errors(images.where(row)), images.open(row) as file:
        return hash(file.read())
