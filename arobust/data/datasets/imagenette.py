"""Loads Imagenette, ten classes of ImageNet chosen by Jeremy Howard (github.com/fastai/imagenette)."""

import functools
import os
from pathlib import Path, PurePosixPath

import numpy as np

from arobust.data.datasets import download
from arobust.data.datasets.wordnet import FOLDER_NAMES, WordNetSet, read_tfds, refuse_split_folder, tfds_table
from arobust.data.formats import class_folders, tar_images, tfds_directory
from arobust.data.formats.image_index import StreamedImages
from arobust.data.split import Split, SplitName
from arobust.errors import UserError

IMAGENETTE = WordNetSet(
    title="Imagenette",
    class_names=functools.partial(tfds_table, "image_classification/imagenette_labels.txt"),
    examples={"train": 9_469, "test": 3_925},
)
# Size and checksum as recorded by tensorflow-datasets.
DOWNLOAD = download.Download(
    base_url="https://s3.amazonaws.com/fast-ai-imageclas",
    name="imagenette2.tgz",
    size=1_557_161_267,
    sha256="6cbfac238434d89fe99e651496f0812ebc7a10fa62bd42d6874042bf01de4efd",
)

_TFDS_NAME = "imagenette"
# Largest images first. The names without a 2 are the first release, which has another split.
_EDITIONS = tuple(f"imagenette{release}{size}" for release in ("2", "") for size in ("", "-320", "-160"))
_TFDS_CONFIGS = tuple(f"{size}{release}" for release in ("-v2", "") for size in ("full-size", "320px", "160px"))


def load_imagenette(path: Path, split: SplitName) -> Split:
    return IMAGENETTE.with_difference_notes(_find_and_read(path, split), split)


def _find_and_read(path: Path, split: SplitName) -> Split:
    """Reads a split from the first copy found. Both splits find the same copy, so a run cannot mix two editions."""
    if path.is_file():
        return _read_archive(path, split)
    for root in (*(path / name for name in _EDITIONS), path):
        if class_folders.named(root, class_folders.SPLIT_NAMES):
            return _read_folder(root, split)
    for archive in (path / f"{name}{suffix}" for name in _EDITIONS for suffix in (".tgz", ".tar.gz", ".tar")):
        if archive.is_file():
            return _read_archive(archive, split)
    if version := tfds_directory.find(path, _TFDS_NAME, _TFDS_CONFIGS):
        return read_tfds(version, _TFDS_NAME, split)
    refuse_split_folder(path)
    return _read_archive(download.fetch(IMAGENETTE.title, DOWNLOAD, path, _check_download), split)


def _read_folder(root: Path, split: SplitName) -> Split:
    candidates = class_folders.named(root, FOLDER_NAMES[split])
    if not candidates:
        raise IMAGENETTE.missing(root, split)
    found = class_folders.read_classes(candidates[0])
    found.check(class_folders.CHECKED_FILES)
    return IMAGENETTE.label(found, class_folders.training_classes(root)).with_notes(*class_folders.training_notes(root))


def _read_archive(archive: Path, split: SplitName) -> Split:
    everything = tar_images.read([archive])
    found = _select(everything, split)
    if not len(found):
        raise IMAGENETTE.missing(archive, split)
    found.check(tar_images.CHECKED_FILES)
    return IMAGENETTE.label(found, _select(everything, "train").class_names()).with_notes(*download.notes(archive))


def _select(everything: StreamedImages, split: SplitName) -> StreamedImages:
    """Picks one split out of all the images in an archive, shortening "imagenette2/val/n01440764" to its class."""
    paths, inverse = np.unique(everything.index["class"], return_inverse=True)
    places = [PurePosixPath(os.fsdecode(path)) for path in paths]
    parents = [place.parent.name.lower() for place in places]
    wanted = next((name for name in FOLDER_NAMES[split] if name in parents), None)
    rows = np.flatnonzero(np.array([parent == wanted for parent in parents], bool)[inverse])
    found = everything.take(rows)
    found.index["class"] = np.array([os.fsencode(place.name) for place in places], bytes)[inverse[rows]]
    return found


def _check_download(partial: Path) -> None:
    """Raises unless the archive holds both splits, with readable images of Imagenette's classes only."""
    try:
        for split in FOLDER_NAMES:
            if foreign := set(_read_archive(partial, split).class_names) - set(IMAGENETTE.class_names()):
                raise UserError(f"{partial} has the class {min(foreign)}, which is not one of Imagenette's.")
    finally:
        tar_images.forget(partial)  # It is about to be renamed or deleted.
