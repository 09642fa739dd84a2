"""Finds images in the usual folder layout: a folder for each split, and in it a folder for each class."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from arobust.data.formats.image_decoding import is_hidden, is_image
from arobust.data.formats.image_index import StreamedImages, canonical, index_rows
from arobust.errors import UserError

TRAIN_NAMES = ("train", "training")
VALIDATION_NAMES = ("val", "validation", "valid")
TEST_NAMES = ("test", "testing")
SPLIT_NAMES = TRAIN_NAMES + VALIDATION_NAMES + TEST_NAMES

# Up to this many files, looking at each before a run costs seconds.
CHECKED_FILES = 50_000


def subfolders(folder: Path) -> list[Path]:
    """Returns the folders directly in `folder`, sorted, without hidden ones."""
    if not folder.is_dir():
        return []
    with os.scandir(folder) as entries:
        return sorted(Path(entry.path) for entry in entries if entry.is_dir() and not is_hidden(entry.name))


def named(root: Path, names: Sequence[str]) -> list[Path]:
    """Returns the folders in `root` that have one of `names`, in upper or lower case, in the order of `names`."""
    present = subfolders(root)
    return [folder for name in names for folder in present if folder.name.lower() == name]


def has_classes(folder: Path) -> bool:
    """Tells whether any folder inside `folder` holds an image."""
    return any(any(_walk(each)) for each in subfolders(folder))


def classes_in(folder: Path) -> tuple[str, ...]:
    """Returns the class names of a split's folder, without listing all its images.

    A folder without images is not a class, unless all are empty: a copy for evaluation may keep just the folders.
    """
    candidates = subfolders(folder)
    classes = [each for each in candidates if any(_walk(each))] or candidates
    return tuple(sorted({canonical(each.name) for each in classes}))


def training_classes(root: Path) -> tuple[str, ...]:
    """Returns the class names of the training folder in `root`, or nothing if it has none."""
    return next(map(classes_in, named(root, TRAIN_NAMES)), ())


def read_classes(folder: Path) -> StreamedImages:
    """Lists the images at any depth in `folder`'s class folders."""
    classes = subfolders(folder)
    parts = [index_rows(n, ((each.name, name, 0, -1) for name in _walk(each))) for n, each in enumerate(classes)]
    if not any(map(len, parts)):
        raise UserError(
            f"{folder} has no class folders with images in them.\n"
            f"Put each image in a folder named after its class, such as {folder / 'cat' / '1.jpg'}."
        )
    return StreamedImages(classes, np.concatenate(parts), _open)


def read_flat(folder: Path) -> StreamedImages:
    """Lists the images directly in `folder`, leaving their class empty."""
    with os.scandir(folder) as entries:
        index = index_rows(0, (("", entry.name, 0, -1) for entry in entries if is_image(entry.name)))
    return StreamedImages([folder], index, _open)


def _walk(folder: Path, prefix: str = "", ancestors: tuple[Path, ...] = ()) -> Iterator[str]:
    """Yields the relative paths of the images below `folder`. Links are followed, except those that form a loop."""
    if (real := folder.resolve()) in ancestors:
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            # The name is asked first because, for a link, is_dir costs a system call.
            if is_image(entry.name) and not entry.is_dir(follow_symlinks=False):
                yield prefix + entry.name
            elif not is_hidden(entry.name) and entry.is_dir():
                yield from _walk(Path(entry.path), f"{prefix}{entry.name}/", (*ancestors, real))


def _open(folder: Path, entry: np.void) -> BinaryIO:
    return (folder / os.fsdecode(entry["name"])).open("rb")
