"""Labels a folder in Tiny ImageNet's layout, where val/images/ holds the images and a text file gives their classes."""

import dataclasses
import os
from pathlib import Path, PurePosixPath

import numpy as np

from arobust.data.formats.image_index import StreamedImages, index_rows
from arobust.errors import UserError
from arobust.runtime import text_files

ANNOTATIONS = "val_annotations.txt"
IMAGES_FOLDER = "images"


def with_annotated_classes(found: StreamedImages, annotations: Path) -> StreamedImages:
    """Returns `found` with the images that are in the folder images/ given the classes that `annotations` lists.

    Images that have been sorted into class folders keep that class, and a copy left behind in images/ is dropped.
    """
    is_unsorted = found.index["class"] == os.fsencode(IMAGES_FOLDER)
    if not is_unsorted.any():
        return found
    classes = _read_annotations(annotations)
    already_sorted = {PurePosixPath(found.name(row)).name for row in np.flatnonzero(~is_unsorted).tolist()}
    rows = []
    for row in np.flatnonzero(is_unsorted).tolist():
        file_name = PurePosixPath(found.name(row)).name
        if file_name in already_sorted:
            continue
        if file_name not in classes:
            raise UserError(f"{found.where(row)} has no label in {annotations}.\nRemove it, or add its line.")
        rows.append((classes[file_name], found.name(row), 0, -1))
    container = int(found.index["container"][is_unsorted][0])
    return dataclasses.replace(found, index=np.concatenate([found.index[~is_unsorted], index_rows(container, rows)]))


def _read_annotations(path: Path) -> dict[str, str]:
    """Returns each image's class, from lines that start with a file name and a class."""
    classes: dict[str, str] = {}
    for number, line in enumerate(text_files.read_lines(path, "the annotations"), 1):
        cells = line.split()
        if cells and (len(cells) < 2 or classes.setdefault(cells[0], cells[1]) != cells[1]):
            raise UserError(f"Line {number} of {path} does not give {cells[0]} exactly one class. Fetch it again.")
    return classes
