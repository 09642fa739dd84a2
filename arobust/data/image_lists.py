"""Chooses and orders a split's images by a text file that names them, such as RobustBench's list for ImageNet."""

import collections
import dataclasses
from typing import NamedTuple

import numpy as np

from arobust.data.formats.image_index import StreamedImages, canonical
from arobust.data.split import Split, some_of
from arobust.errors import UserError
from arobust.runtime import text_files
from arobust.runtime.urls import refuse_url

_FORM = "Write one image on each line, as CLASS/FILE: n09468604/ILSVRC2012_val_00015253.JPEG."


class ImageList(NamedTuple):
    """Holds the file `path` as `lines`, which maps the number of each line that is not blank to the image it names."""

    path: str
    lines: dict[int, str]


def read(path: str) -> ImageList:
    """Reads a list with one image on each line."""
    refuse_url("data.test_list", path)
    numbered = enumerate(text_files.read_lines(path, "the image list"), 1)
    lines = {number: canonical(line).replace("\\", "/") for number, line in numbered if line}
    if not lines:
        raise UserError(f"The image list {path} is empty.\n{_FORM}")
    return ImageList(path, lines)


def select(data: Split, listed: ImageList) -> Split:
    """Returns the images of `data` that `listed` names, in its order."""
    images = data.images
    if not isinstance(images, StreamedImages) or not images.name(0):
        raise UserError(
            f"This data stores no file names, so the image list {listed.path} cannot choose from it.\n"
            "Point data.dir at a copy in folders or an archive, or unset data.test_list and use eval.examples."
        )
    by_file_name = collections.defaultdict(list)
    for row, label in enumerate(data.labels):
        name = canonical(f"{data.class_names[label]}/{images.name(row)}")
        by_file_name[_file_name(name)].append((row, name))
    line_of_row: dict[int, int] = {}
    for number, line in listed.lines.items():
        where = f"Line {number} of {listed.path} names {line[:200]!r}"
        row = _find(line, by_file_name[_file_name(line)], where)
        if line_of_row.setdefault(row, number) != number:
            raise UserError(f"{where}, as line {line_of_row[row]} does.\nRemove one, or the image would count twice.")
    rows = np.array(list(line_of_row))
    # Every listed image is there, so it does not matter how many others are.
    notes = tuple(note for note in data.notes if note.kind != "size")
    return dataclasses.replace(data, images=images.take(rows), labels=data.labels[rows], notes=notes, is_listed=True)


def _file_name(path: str) -> str:
    return path.rpartition("/")[2]


def _find(line: str, candidates: list[tuple[int, str]], where: str) -> int:
    """Returns the row that `line` means, among the (row, CLASS/FILE) of the images that have its file name.

    The line may have more folders in front, or fewer if that leaves no doubt.
    """
    matches = [(row, name) for row, name in candidates if name == line] or [
        (row, name) for row, name in candidates if line.endswith(f"/{name}") or name.endswith(f"/{line}")
    ]
    if len(matches) == 1:
        return matches[0][0]
    if matches:
        raise UserError(f"{where}, which could be any of {some_of([name for _, name in matches])}.\n{_FORM}")
    if candidates:
        raise UserError(
            f"{where}, but the test split has that file name only as {some_of([name for _, name in candidates])}.\n"
            "Check the data's labels. If its classes only have other names, list the file names alone."
        )
    raise UserError(f"{where}, which is not in the test split.\nCheck data.dir and the list. {_FORM}")
