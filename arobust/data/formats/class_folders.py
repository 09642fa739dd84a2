"""Finds images in the usual folder layout: a folder for each split, and in it a folder for each class."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from arobust.data.formats import class_order, tiny_imagenet
from arobust.data.formats.image_decoding import is_hidden, is_image
from arobust.data.formats.image_index import StreamedImages, canonical, index_rows
from arobust.data.split import Note, some_of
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
    return class_order.in_order(canonical(each.name) for each in classes)


def training_classes(root: Path) -> tuple[str, ...]:
    """Returns the class names of the training folder in `root`, or nothing if it has none."""
    return next(map(classes_in, named(root, TRAIN_NAMES)), ())


def training_notes(root: Path) -> tuple[Note, ...]:
    """Returns notes on broken links and empty folders in `root` that may hide a split or a training class."""
    links = [path for path in _dangling_links(root) if path.name.lower() in SPLIT_NAMES]
    notes = _link_notes(root, links)
    return notes + next((_left_out(folder) for folder in named(root, TRAIN_NAMES)), ())


def read_classes(folder: Path) -> StreamedImages:
    """Lists the images at any depth in `folder`'s class folders, with notes on what had to be left out."""
    classes = subfolders(folder)
    links: list[Path] = []
    parts = [index_rows(n, ((each.name, name, 0, -1) for name in _walk(each, links))) for n, each in enumerate(classes)]
    if not any(map(len, parts)):
        raise no_classes_error([folder])
    found = StreamedImages(classes, np.concatenate(parts), _open, _left_out(folder) + _link_notes(folder.parent, links))
    annotations = folder / tiny_imagenet.ANNOTATIONS
    return tiny_imagenet.with_annotated_classes(found, annotations) if annotations.is_file() else found


def no_classes_error(folders: Sequence[Path]) -> UserError:
    """Returns the error for `folders`, any of which could have been a split if its images were sorted by class."""
    links = "".join(f" {note.text}" for each in folders for note in _link_notes(each.parent, _dangling_links(each)))
    return UserError(
        f"{' and '.join(map(str, folders))} {'has' if len(folders) == 1 else 'have'} no class folders with images in "
        f"them.{links}\nPut each image in a folder named after its class, such as {folders[-1] / 'cat' / '1.jpg'}."
    )


def read_flat(folder: Path) -> StreamedImages:
    """Lists the images directly in `folder`, leaving their class empty."""
    with os.scandir(folder) as entries:
        index = index_rows(0, (("", entry.name, 0, -1) for entry in entries if is_image(entry.name)))
    return StreamedImages([folder], index, _open)


def _walk(
    folder: Path, dangling: list[Path] | None = None, prefix: str = "", ancestors: tuple[Path, ...] = ()
) -> Iterator[str]:
    """Yields the relative paths of the images below `folder`, and adds links that lead nowhere to `dangling`.

    Links are followed, except those that form a loop.
    """
    if (real := folder.resolve()) in ancestors:
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            # The name is tested first because, for a link, is_dir costs a system call.
            if is_image(entry.name) and not entry.is_dir(follow_symlinks=False):
                yield prefix + entry.name
            elif not is_hidden(entry.name) and entry.is_dir():
                yield from _walk(Path(entry.path), dangling, f"{prefix}{entry.name}/", (*ancestors, real))
            elif dangling is not None and _dangles(entry):
                dangling.append(Path(entry.path))


def _dangles(entry: os.DirEntry[str]) -> bool:
    return entry.is_symlink() and not is_hidden(entry.name) and not Path(entry.path).exists()


def _dangling_links(folder: Path) -> list[Path]:
    with os.scandir(folder) as entries:
        return [Path(entry.path) for entry in entries if _dangles(entry)]


def _listing(text: str, names: Sequence[str], refusal: str = "") -> tuple[Note, ...]:
    return (Note("left_out", f"{text}: {some_of(names)}.", refusal),) if names else ()


def _link_notes(root: Path, links: Sequence[Path]) -> tuple[Note, ...]:
    """Returns a note on dangling `links`. Notes get shared, so it names them relative to `root`."""
    names = sorted(link.relative_to(root).as_posix() for link in links)
    refusal = (
        f"These links in {root} lead nowhere, so images or classes would be missing: {some_of(names)}.\n"
        "Repair or remove them."
    )
    return _listing("These links lead nowhere, so what they stood for is left out", names, refusal)


def _left_out(folder: Path) -> tuple[Note, ...]:
    """Returns notes on the entries of a split's folder that look like classes or images, but are not used."""
    notes = _link_notes(folder.parent, _dangling_links(folder))
    classes = subfolders(folder)
    empty = [each.name for each in classes if not any(_walk(each))]
    if len(empty) == len(classes):
        return notes
    # Sorting Tiny ImageNet's validation images leaves their old folder behind.
    empty = [name for name in empty if name != tiny_imagenet.IMAGES_FOLDER]
    refusal = (
        f"These folders in {folder} hold no images, so it is unclear whether they are classes: {some_of(empty)}.\n"
        "Add their images, or remove them. To evaluate without a class's images and keep its label, remove its test "
        "folder, and give train/ a folder for every class (all empty, or all with images)."
    )
    notes += _listing(f"These folders in {folder.name}/ hold no images, and are left out", empty, refusal)
    loose = sorted(path.name for path in folder.iterdir() if is_image(path.name) and path.is_file())
    return notes + _listing(f"These images in {folder.name}/ are in no class folder, and are left out", loose)


def _open(folder: Path, entry: np.void) -> BinaryIO:
    return (folder / os.fsdecode(entry["name"])).open("rb")
