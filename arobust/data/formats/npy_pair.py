"""Reads a test set from two `.npy` files, of images and of labels, as CIFAR-10.1 is published."""

import re
from pathlib import Path

import numpy as np

from arobust.data.formats import npz
from arobust.data.formats.image_decoding import is_hidden
from arobust.data.split import Split, SplitName
from arobust.errors import UserError

# The word in a file's name that says what it holds. The rest of the name is the same in both files.
_IMAGES = re.compile(r"(?<![a-z])(data|images?|x)(?![a-z])")
_LABELS = re.compile(r"(?<![a-z])(labels?|targets?|y)(?![a-z])")


def find_pairs(path: Path) -> list[tuple[Path, Path]]:
    """Returns the files of images and labels that are in a folder, or the pair that a file belongs to."""
    folder = path if path.is_dir() else path.parent
    files = sorted(each for each in folder.iterdir() if each.suffix.lower() == ".npy" and not is_hidden(each.name))
    labels = {_LABELS.sub("*", each.name.lower()): each for each in files if _LABELS.search(each.name.lower())}
    names = {each: _IMAGES.sub("*", each.name.lower()) for each in files if each not in labels.values()}
    pairs = [(each, labels[name]) for each, name in names.items() if name in labels]
    return [pair for pair in pairs if path in (folder, *pair)]


def read_pair(pairs: list[tuple[Path, Path]], split: SplitName) -> Split:
    """Reads the one pair that `find_pairs` has found. Its classes are numbers."""
    (images, labels), *others = pairs
    if split == "train":
        raise UserError(
            f"{images.name} and {labels.name} are read only as a test set.\n"
            "To train, save the data with numpy.savez as x_train, y_train, x_test and y_test."
        )
    if others:
        raise UserError(
            f"{images.parent} holds several sets of images, such as {images.name} and {others[0][0].name}.\n"
            "Point --config.data.dir at the file of the one that you want."
        )
    try:
        numbers = npz.as_labels(_load(labels), labels.name)
        return npz.as_split(_load(images), images.name, numbers, tuple(map(str, range(numbers.max() + 1))), split)
    except ValueError as error:
        raise UserError(f"Cannot use the .npy files in {images.parent}: {error}") from error


def _load(path: Path) -> np.ndarray:
    try:
        return np.asarray(np.lib.format.open_memmap(path, mode="r"))
    except ValueError as error:
        raise ValueError(
            f"{path.name} is not a whole array of numbers ({error}).\nDownload or save it again."
        ) from error
