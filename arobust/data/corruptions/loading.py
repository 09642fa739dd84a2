"""Finds the official files of a corrupted test set, and corrupts the test set's own images if there are none."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from arobust.data.corruptions import effects, severities
from arobust.data.corruptions.severities import NAMES, SEVERITIES
from arobust.data.datasets.imagenet import IMAGENET
from arobust.data.formats import class_folders
from arobust.data.formats.image_index import labelled
from arobust.data.split import Images, Split
from arobust.data.transforms.resize_and_crop import Interpolation, central_square
from arobust.errors import UserError
from arobust.runtime.urls import refuse_url

OFFICIAL_FILES, REGENERATED = "official files", "regenerated"
_TITLES = {"cifar10": "CIFAR-10-C", "cifar100": "CIFAR-100-C", "imagenet": "ImageNet-C"}
_IMAGENET_ARCHIVES = {"noise": NAMES[:3], "blur": NAMES[3:7], "weather": NAMES[7:11], "digital": NAMES[11:]}
_STORED_QUALITY = 85  # of ImageNet-C's JPEG files


class Corrupted(NamedTuple):
    """Gives access to a test set under every corruption.

    `split(name, severity)` returns the corrupted examples. `source` is "official files" or "regenerated". `edition` is
    32 for the severities of CIFAR-10-C, and 224 for those of ImageNet-C.
    """

    source: str
    edition: int
    split: Callable[[str, int], Split]


def find(
    dataset: str,
    test: Split,
    *,
    directory: str,
    data_dir: str,
    image_size: int,
    crop_fraction: float,
    seed: int,
    interpolation: Interpolation = "bilinear",
) -> Corrupted:
    """Returns the corrupted versions of `test`, having checked that all 15 can be read or regenerated.

    `test` may be only the first examples of the test set. `directory`, if given, must hold the official files.
    Otherwise they are looked for in and beside `data_dir`.
    """
    root = _official_folder(dataset, directory, data_dir)
    if root is None:
        effects.frost_folder()
        view = functools.partial(
            central_square, size=image_size, crop_fraction=crop_fraction, interpolation=interpolation
        )

        def regenerate(name: str, severity: int) -> Split:
            images = _Regenerated(test.images, view, name, severity, seed)
            return dataclasses.replace(test, images=images, unrounded=None)

        return Corrupted(REGENERATED, severities.edition_for(image_size), regenerate)
    edition, read = (224, _read_folders) if dataset == "imagenet" else (32, _read_arrays)

    def official(name: str, severity: int) -> Split:
        found = read(root, name, severity, test.class_names).first(len(test))
        if not np.array_equal(found.labels, test.labels):
            raise UserError(
                f"The labels of {name} in {root} are not those of the {dataset} test set.\n"
                f"Check that it is all of {_TITLES[dataset]}."
            )
        return found

    for name in NAMES:
        official(name, SEVERITIES[-1])
    return Corrupted(OFFICIAL_FILES, edition, official)


@dataclasses.dataclass(frozen=True, eq=False)
class _Regenerated:
    """Corrupts images on demand. Its randomness depends only on the seed, corruption, severity and image index."""

    clean: Images
    view: Callable[[np.ndarray], np.ndarray]
    name: str
    severity: int
    seed: int

    def __len__(self) -> int:
        return len(self.clean)

    def __getitem__(self, index: int) -> np.ndarray:
        rng = np.random.default_rng([self.seed, NAMES.index(self.name), self.severity, index])
        image = severities.corrupt(self.view(self.clean[index]), self.name, self.severity, rng)
        return image if severities.edition_for(len(image)) == 32 else effects.through_jpeg(image, _STORED_QUALITY)


def _official_folder(dataset: str, directory: str, data_dir: str) -> Path | None:
    refuse_url("eval.corruptions_dir", directory)
    title = _TITLES.get(dataset)
    if title is None:
        if directory:
            raise UserError(f"{dataset} has no official corruption files. Leave eval.corruptions_dir empty.")
        return None
    given = Path(directory or data_dir).expanduser()
    places = [given] if directory else [given, given.parent] if data_dir else []
    for place in places:
        if found := class_folders.named(place, [title.lower()]):
            return found[0]
        if (place / title).is_symlink():
            raise UserError(f"{place / title} is a link that does not lead to a folder.\nRepair or remove the link.")
    for archive in (given, *(place / f"{title}.tar" for place in places)):
        if archive.name == f"{title}.tar" and archive.is_file():
            raise _still_packed(archive)
    if directory and not given.is_dir():
        raise UserError(f"eval.corruptions_dir is {directory!r}, which is not a folder. Point it at {title}, unpacked.")
    return given if directory else None


def _still_packed(archive: Path) -> UserError:
    return UserError(f"{archive} is still packed. Unpack it there, with `tar -xf {archive.name}`.")


def _missing(root: Path, what: str) -> UserError:
    return UserError(f"{root} lacks {what}, and the score needs all 15 corruptions at 5 severities. Fetch it again.")


def _read_arrays(root: Path, name: str, severity: int, class_names: tuple[str, ...]) -> Split:
    """Reads CIFAR-10-C's layout: one .npy file for each corruption, in five blocks of rising severity."""
    images, labels = (_memory_map(root / f"{stem}.npy") for stem in (name, "labels"))
    if images.dtype != np.uint8 or images.shape != (*labels.shape, 32, 32, 3) or len(labels) % len(SEVERITIES):
        raise UserError(
            f"{root / name}.npy holds {images.dtype} of shape {images.shape}, for labels of shape {labels.shape}.\n"
            "The official file holds uint8 of shape (50000, 32, 32, 3). Fetch it again."
        )
    size = len(labels) // len(SEVERITIES)
    block = slice((severity - 1) * size, severity * size)
    return Split(images[block], labels[block].astype(np.int32), class_names)


def _memory_map(path: Path) -> np.ndarray:
    if not path.is_file():
        raise _missing(path.parent, path.name)
    try:
        return np.lib.format.open_memmap(path, "r")
    except (OSError, ValueError, EOFError) as error:
        raise UserError(f"{path} is truncated or damaged. Fetch it again.") from error


def _read_folders(root: Path, name: str, severity: int, class_names: tuple[str, ...]) -> Split:
    """Reads ImageNet-C's layout: <corruption>/<severity>/<class>/, perhaps inside a folder such as blur/."""
    for parent in (root, *class_folders.subfolders(root)):
        if all((parent / name / str(level)).is_dir() for level in SEVERITIES):
            found = class_folders.read_classes(parent / name / str(severity))
            split = labelled(found, _as_folder_names(class_names, found.class_names()))
            return dataclasses.replace(split, class_names=class_names)
    # ImageNet-C is published as one archive for each group of corruptions, such as blur.tar.
    group = next(group for group, names in _IMAGENET_ARCHIVES.items() if name in names)
    if (archive := root / f"{group}.tar").is_file():
        raise _still_packed(archive)
    raise _missing(root, f"the folders {name}/1 to {name}/5")


def _as_folder_names(class_names: tuple[str, ...], folders: tuple[str, ...]) -> tuple[str, ...]:
    """Returns what ImageNet-C's `folders` call each of `class_names`. Either may use WordNet ids or indices."""
    if set(folders) & set(class_names):
        return class_names
    indices = {name: str(index) for index, name in enumerate(IMAGENET.class_names())}
    other_name = indices | {index: name for name, index in indices.items()}
    return tuple(other_name.get(name, name) for name in class_names)
