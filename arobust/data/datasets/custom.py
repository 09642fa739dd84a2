"""Loads the user's own images, from class folders or from an `.npz` file."""

from pathlib import Path

from arobust.data.formats import class_folders
from arobust.data.formats.image_decoding import is_hidden
from arobust.data.formats.image_index import labelled
from arobust.data.formats.npz import read_arrays
from arobust.data.split import Split, SplitName
from arobust.errors import UserError

LAYOUTS = "a folder with train/ and val/, validation/ or test/, each of class folders, or at an .npz file"

_FOLDER_NAMES: dict[SplitName, tuple[str, ...]] = {
    "train": class_folders.TRAIN_NAMES,
    "test": class_folders.TEST_NAMES + class_folders.VALIDATION_NAMES,
}


def load_custom(path: Path, split: SplitName) -> Split:
    if path.is_file():
        return read_arrays(path, split)
    if class_folders.named(path, class_folders.SPLIT_NAMES):
        return _read_folders(path, split)
    files = sorted(file for file in path.iterdir() if file.suffix.lower() == ".npz" and not is_hidden(file.name))
    if len(files) > 1:
        raise UserError(
            f"{path} holds {len(files)} .npz files, such as {files[0].name} and {files[1].name}.\n"
            "Point --config.data.dir at the one that has both splits."
        )
    if not files:
        raise UserError(
            f"{path} has no folders for the splits and no .npz file.\nPoint --config.data.dir at {LAYOUTS}."
        )
    return read_arrays(files[0], split)


def _read_folders(root: Path, split: SplitName) -> Split:
    candidates = class_folders.named(root, _FOLDER_NAMES[split])
    if not candidates:
        wanted = "train/" if split == "train" else "val/, validation/ or test/"
        raise UserError(f"{root} has no {wanted} folder.\nAdd one, with a folder of images for each class.")
    # A competition's test folder is often flat and unlabelled, beside a labelled validation folder.
    found = class_folders.read_classes(next(filter(class_folders.has_classes, candidates), candidates[0]))
    found.check(class_folders.CHECKED_FILES)
    return labelled(found, class_folders.training_classes(root) or found.class_names())
