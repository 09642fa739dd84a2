"""Holds what the loaders of ImageNet and Imagenette share, since both name their classes by WordNet id."""

import dataclasses
import importlib.util
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from arobust.data.formats import class_folders, tfds_directory, tfds_images
from arobust.data.formats.image_index import StreamedImages, labelled
from arobust.data.split import Note, Split, SplitName, size_notes, some_of
from arobust.errors import UserError

WORDNET_ID = re.compile(r"n\d{8}")
# The labelled images that both publishers hold out are called validation images. ImageNet's test images have no labels.
FOLDER_NAMES: dict[SplitName, tuple[str, ...]] = {
    "train": class_folders.TRAIN_NAMES,
    "test": class_folders.VALIDATION_NAMES + class_folders.TEST_NAMES,
}
_TFDS_SPLITS: dict[SplitName, str] = {"train": "train", "test": "validation"}


def read_tfds(version: Path, name: str, split: SplitName) -> Split:
    """Reads a split of the data set `name` from the TFDS directory `version`, in the order of the official files."""
    return tfds_images.read_by_file_name(tfds_directory.describe(version, name), _TFDS_SPLITS[split])


def tfds_table(relative_path: str) -> tuple[str, ...]:
    """Returns the lines of a label file that ships with TFDS, without importing TFDS, which takes seconds."""
    spec = importlib.util.find_spec("tensorflow_datasets")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("No module named 'tensorflow_datasets'")
    return tuple((Path(spec.origin).parent / relative_path).read_text(encoding="ascii").split())


@dataclasses.dataclass(frozen=True)
class WordNetSet:
    """Holds the published facts about ImageNet or a subset of it."""

    title: str
    class_names: Callable[[], tuple[str, ...]]
    examples: Mapping[SplitName, int]

    def label(self, found: StreamedImages, training_classes: Sequence[str]) -> Split:
        """Makes a split of `found`, with the training set's class indices if known, or else the official ones.

        If `found` has classes that are not official, its own classes are used.
        """
        present, official = found.class_names(), self.class_names()
        return labelled(found, training_classes or (official if set(present) <= set(official) else present))

    def with_difference_notes(self, data: Split, split: SplitName) -> Split:
        """Returns `data` with added notes on how it differs from the official split."""
        data = data.with_notes(*size_notes(self.title, split, len(data), self.examples[split]))
        official, present = self.class_names(), set(data.class_names)
        if data.class_names == official:
            # Nothing that is left out can have shifted a label, and the note on the size counts what is missing.
            return dataclasses.replace(data, notes=tuple(note._replace(refusal="") for note in data.notes))
        text = f"This {self.title} has {len(data.class_names)} classes, not the official {len(official)} ids."
        is_numbered = present == set(map(str, range(len(present))))
        if is_numbered and len(present) == len(official):
            text = f"This {self.title}'s classes are numbered, so they cannot be checked against its WordNet ids."
        if is_numbered or not (foreign := sorted(present - set(official))):
            return data.with_notes(Note("unofficial", text))
        cure = (
            f"Move what is in {foreign[0]}/ up by one folder."
            if len(present) == 1
            else "Name the folders by WordNet id, or from 0 without gaps. For other classes, set data.name=custom."
        )
        refusal = f"These folders are not classes of {self.title}, so their labels are unknown: {some_of(foreign)}."
        return data.with_notes(Note("unofficial", text, f"{refusal}\n{cure}"))

    def missing(self, place: Path, split: SplitName) -> UserError:
        """Returns the error for a folder or archive that lacks a split."""
        return UserError(
            f"{place} lacks {self.title}'s {FOLDER_NAMES[split][0]} images.\n"
            "Fetch the data again, or point --config.data.dir at a complete copy."
        )


def refuse_split_folder(path: Path) -> None:
    """Raises if `path` is one split's folder, which would otherwise seem to hold no data and start a download."""
    if any(WORDNET_ID.fullmatch(folder.name) for folder in class_folders.subfolders(path)):
        raise UserError(
            f"{path} holds class folders, so it is one split.\n"
            "Point --config.data.dir at the folder that holds train/ and val/."
        )
