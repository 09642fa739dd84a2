"""Loads ImageNet, as in ILSVRC2012 (Russakovsky et al. 2015). Its terms of access rule out a download."""

import contextlib
import functools
from pathlib import Path

from arobust.data.datasets import wordnet
from arobust.data.datasets.imagenet_labels import with_classes
from arobust.data.datasets.wordnet import FOLDER_NAMES, WORDNET_ID
from arobust.data.formats import class_folders, class_order, tar_images, tfds_directory
from arobust.data.formats.image_index import StreamedImages
from arobust.data.split import Split, SplitName
from arobust.errors import UserError

IMAGENET = wordnet.WordNetSet(
    title="ImageNet",
    class_names=functools.partial(wordnet.tfds_table, "datasets/imagenet2012/labels.txt"),
    examples={"train": 1_281_167, "test": 50_000},
)

_TFDS_NAME = "imagenet2012"
_OFFICIAL_NAMES: dict[SplitName, str] = {"train": "ILSVRC2012_img_train", "test": "ILSVRC2012_img_val"}
_OWN_FOLDERS = ("imagenet", "imagenet2012", "imagenet-1k", "ilsvrc2012", "imagenet-object-localization-challenge")
# Where Kaggle's edition keeps its images, and where TFDS asks for the archives to be put.
_INNER_FOLDERS = ("ILSVRC/Data/CLS-LOC", "Data/CLS-LOC", "CLS-LOC", "", "downloads/manual")
_KAGGLE_DEPTH = 3


def load_imagenet(path: Path, split: SplitName) -> Split:
    return IMAGENET.with_difference_notes(_find_and_read(path, split), split)


def _find_and_read(path: Path, split: SplitName) -> Split:
    if path.is_file():
        # An archive holds one split. The other, and the labels, are looked for beside it.
        if path.stem not in _OFFICIAL_NAMES.values():
            raise UserError(
                f"{path} is not {' or '.join(f'{name}.tar' for name in _OFFICIAL_NAMES.values())}.\n"
                "Give the archive its official name, or point --config.data.dir at a folder."
            )
        return _read(path.parent, split, path if path.stem == _OFFICIAL_NAMES[split] else None)
    roots = [base / inner for base in (*class_folders.named(path, _OWN_FOLDERS), path) for inner in _INNER_FOLDERS]
    for root in roots:
        if _source(root, split):
            return _read(root, split)
    if version := tfds_directory.find(path, _TFDS_NAME):
        return wordnet.read_tfds(version, _TFDS_NAME, split)
    wordnet.refuse_split_folder(path)
    raise UserError(
        f"{path} lacks ImageNet's {FOLDER_NAMES[split][0]} images, and they cannot be downloaded without an account.\n"
        f"Get {_OFFICIAL_NAMES[split]}.tar from https://image-net.org, or the edition on Kaggle.\n"
        "Then point --config.data.dir at the folder with the archives, with train/ and val/, or with a TFDS copy."
    )


def _source(root: Path, split: SplitName) -> Path | None:
    """Returns the folder or archive in `root` that holds a split, or None if there is neither."""
    official = _OFFICIAL_NAMES[split]
    for folder in class_folders.named(root, (*FOLDER_NAMES[split], official.lower())):
        is_test = folder.name.lower() in class_folders.TEST_NAMES  # A flat test/ has the challenge's unlabelled images.
        if class_folders.has_classes(folder) if is_test else any(folder.iterdir()):
            return folder
    return archive if (archive := root / f"{official}.tar").is_file() else None


def _read(root: Path, split: SplitName, source: Path | None = None) -> Split:
    source = source or _source(root, split)
    if source is None:
        raise IMAGENET.missing(root, split)
    found, checked = _list_images(source)
    if not len(found):
        raise IMAGENET.missing(source, split)
    if split == "test" and not (source.is_dir() and class_folders.has_classes(source)):
        found = with_classes(found, [source, root, *root.parents[:_KAGGLE_DEPTH]])
    elif found.class_names() in (("",), (source.stem,)):
        raise UserError(f"The images in {source} are not sorted by class.\nPut each in a folder named by WordNet id.")
    found.check(checked)
    data = IMAGENET.label(found, found.class_names() if split == "train" else _training_classes(root))
    return data.with_notes(*class_folders.training_notes(root))


def _list_images(source: Path) -> tuple[StreamedImages, int]:
    """Returns the images in a folder or archive, and the largest number for which it is cheap to check every file."""
    if archives := [source] if source.is_file() else _class_archives(source):
        return tar_images.read(archives), tar_images.CHECKED_FILES
    read = class_folders.read_classes if class_folders.has_classes(source) else class_folders.read_flat
    return read(source), class_folders.CHECKED_FILES


def _class_archives(folder: Path) -> list[Path]:
    """Returns the one-class .tar files that the training archive unpacks into, unless they are unpacked as well."""
    archives = {path.stem: path for path in sorted(folder.glob("n*.tar")) if WORDNET_ID.fullmatch(path.stem)}
    unpacked = {each.name for each in class_folders.subfolders(folder) if WORDNET_ID.fullmatch(each.name)}
    if unpacked >= archives.keys():
        return []
    if unpacked - archives.keys():
        raise UserError(f"{folder} has some classes as folders and others as .tar files. Finish unpacking them.")
    return list(archives.values())


def _training_classes(root: Path) -> tuple[str, ...]:
    """Returns the class names of the training images in `root`, or nothing if those are absent or unreadable."""
    source = _source(root, "train")
    if source is None:
        return ()
    # Evaluation has no reason to stop for a training set that is still being downloaded or unpacked.
    with contextlib.suppress(UserError):
        if source.is_file():
            return class_order.in_order(tar_images.inner_archives(source))
        return tuple(archive.stem for archive in _class_archives(source)) or class_folders.classes_in(source)
    return ()
