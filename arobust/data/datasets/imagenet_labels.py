"""Labels ImageNet's validation images, which are published in one flat folder, apart from their labels."""

import csv
import dataclasses
import io
from collections.abc import Sequence
from pathlib import Path

from arobust.data.datasets.wordnet import WORDNET_ID, tfds_table
from arobust.data.formats.folder_or_archive import read_files
from arobust.data.formats.image_index import StreamedImages, index_rows
from arobust.errors import UserError
from arobust.runtime import text_files

_SOLUTION = "LOC_val_solution.csv"
_DEVKITS = ("ILSVRC2012_devkit_t12/data", "ILSVRC2012_devkit_t12.tar.gz")
_GROUND_TRUTH = "ILSVRC2012_validation_ground_truth.txt"
_META = "meta.mat"


def with_classes(found: StreamedImages, places: Sequence[Path]) -> StreamedImages:
    """Returns the images of one flat folder or archive with a class given to each.

    The classes come from Kaggle's table or the devkit if one is in `places`, and otherwise from the list in TFDS.
    """
    source, classes = _find_table(places)
    rows = []
    for row, entry in enumerate(found.index):
        name = found.name(row)
        if (stem := name.rpartition(".")[0]) not in classes:
            raise UserError(
                f"{found.where(row)} is not in a class folder, and has no label in {source}.\n"
                f"Remove it, or put a complete {_SOLUTION} or devkit beside the validation images."
            )
        rows.append((classes[stem], name, entry["position"], entry["size"]))
    return dataclasses.replace(found, index=index_rows(0, rows))


def _find_table(places: Sequence[Path]) -> tuple[object, dict[str, str]]:
    for place in places:
        if (place / _SOLUTION).is_file():
            return place / _SOLUTION, read_solution(place / _SOLUTION)
        for devkit in (place / name for name in _DEVKITS):
            if devkit.exists():
                return devkit, _by_image(_read_devkit(devkit))
    return "the official list", _by_image(tfds_table("datasets/imagenet2012/validation_labels.txt"))


def _by_image(classes: Sequence[str]) -> dict[str, str]:
    return {f"ILSVRC2012_val_{number:08d}": name for number, name in enumerate(classes, 1)}


def read_solution(path: Path) -> dict[str, str]:
    """Reads Kaggle's LOC_val_solution.csv into a map from image name to class."""
    table = csv.DictReader(text_files.read_lines(path, "the labels"), restval="")
    if not {"ImageId", "PredictionString"} <= set(table.fieldnames or ()):
        raise UserError(f"{path} does not start with 'ImageId,PredictionString', with a comma. Fetch it again.")
    classes: dict[str, str] = {}
    for row in filter(lambda row: row["ImageId"], table):
        image, names = row["ImageId"], set(WORDNET_ID.findall(row["PredictionString"]))
        if len(names) != 1 or {classes.setdefault(image, min(names))} != names:
            raise UserError(f"Line {table.line_num} of {path} does not give {image} exactly one class. Fetch it again.")
    return classes


def _read_devkit(devkit: Path) -> list[str]:
    """Returns the WordNet id of each validation image, by looking up the devkit's own class numbers in `meta.mat`."""
    import scipy.io

    contents = read_files(devkit, (_GROUND_TRUTH, _META))
    if missing := [name for name in (_GROUND_TRUTH, _META) if name not in contents]:
        raise UserError(f"{devkit} lacks {' and '.join(missing)}. Fetch the devkit again, or remove it.")
    try:
        synsets = scipy.io.loadmat(io.BytesIO(contents[_META]), squeeze_me=True)["synsets"]
        names = {str(int(synset["ILSVRC2012_ID"])): str(synset["WNID"]) for synset in synsets}
    except Exception as error:  # SciPy documents no limit to what a damaged file raises
        raise UserError(f"{devkit / _META} is damaged or has no synsets. Fetch the devkit again.") from error
    lines = text_files.decode_lines(contents[_GROUND_TRUTH], devkit / _GROUND_TRUTH)
    for number, line in enumerate(lines, 1):
        if line not in names and any(lines[number - 1 :]):  # Blank lines may end the file.
            raise UserError(
                f"Line {number} of {devkit / _GROUND_TRUTH} is {line[:40]!r}, not a class's number in {_META}.\n"
                "Fetch the devkit again."
            )
    return [names[line] for line in lines if line]
