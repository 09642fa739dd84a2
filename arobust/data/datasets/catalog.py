"""Names the data sets that `data.name` can choose, and loads a split of one."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import get_args

from arobust.data import image_lists
from arobust.data.datasets import tfds
from arobust.data.datasets.cifar import load_cifar
from arobust.data.datasets.cifar_editions import CIFAR10, CIFAR100
from arobust.data.datasets.custom import LAYOUTS, load_custom
from arobust.data.datasets.digits import load_digits
from arobust.data.datasets.imagenet import load_imagenet
from arobust.data.datasets.imagenette import load_imagenette
from arobust.data.formats.class_order import ClassOrder
from arobust.data.formats.image_index import StreamedImages, relabelled
from arobust.data.plausibility import content_notes
from arobust.data.split import Split, SplitName, some_of
from arobust.errors import UserError, unknown
from arobust.runtime.urls import refuse_url

_SPLITS: tuple[SplitName, ...] = ("train", "test")


def _load_custom(directory: str, split: SplitName) -> Split:
    if not directory:
        raise UserError(f"The data set 'custom' needs your images.\nPoint --config.data.dir at {LAYOUTS}.")
    return load_custom(resolve_directory(directory, downloads=False), split)


# Each loader takes `data.dir` and the name of a split.
DATASETS: dict[str, Callable[[str, SplitName], Split]] = {
    "cifar10": lambda directory, split: load_cifar(CIFAR10, resolve_directory(directory), split),
    "cifar100": lambda directory, split: load_cifar(CIFAR100, resolve_directory(directory), split),
    "imagenette": lambda directory, split: load_imagenette(resolve_directory(directory), split),
    "imagenet": lambda directory, split: load_imagenet(resolve_directory(directory, downloads=False), split),
    "digits": load_digits,
    "custom": _load_custom,
}


def check_name(name: str) -> None:
    """Raises UserError unless `name` is in `DATASETS` or has the form `tfds:NAME`. It reads no files."""
    if name.startswith(tfds.PREFIX):
        tfds.parse_name(name)
    elif name not in DATASETS:
        listing = f"Choose from: {', '.join(DATASETS)}, or tfds:NAME for a data set of tensorflow-datasets."
        raise unknown("data set", name, DATASETS, listing=listing)


def load_split(
    name: str,
    directory: str,
    split: SplitName,
    *,
    class_names: Sequence[str] | None = None,
    class_order: ClassOrder | None = None,
    image_list: str = "",
    exif_rotation: bool = True,
    strict: bool = True,
) -> Split:
    """Loads a split of a data set, downloading it first if need be.

    Args:
        name: A key of `DATASETS`, or `tfds:NAME`.
        directory: The data set's own folder or archive, or the folder that holds it. "" is TFDS's default folder.
        split: "train" or "test".
        class_names: The classes of a stored run. If they are this split's in another order, it is relabelled to match,
            and class folders are read in that order. If they are other classes, the split is returned as it is.
        class_order: How class folders that are numbered get their labels: "numeric" (2 before 10), as by default, or
            "alphabetical" (10 before 2), as in torchvision. It has an effect only if `Split.order_is_ambiguous`.
        image_list: A text file of lines such as "n09468604/ILSVRC2012_val_00015253.JPEG", which chooses the test
            split's images and their order. The training split ignores it.
        exif_rotation: Whether image files are turned upright as their EXIF data says.
        strict: False is for runs that were begun with version 0.2 or earlier, and must keep their data. What is
            otherwise refused then loads with a note, and test images are rounded to 8 bits.

    >>> load_split("digits", "", "test").images.shape
    (500, 8, 8, 3)
    """
    check_name(name)
    if split not in _SPLITS:
        raise unknown("split", split, _SPLITS)
    if class_order not in (None, *get_args(ClassOrder)):
        raise unknown("class order", class_order, get_args(ClassOrder))
    listed = image_lists.read(image_list) if image_list and split == "test" else None
    try:
        if name in DATASETS:
            data = DATASETS[name](directory, split)
        else:
            tfds_name, path = tfds.parse_name(name), resolve_directory(directory)
            data = tfds.load_tfds(tfds_name, path, split, exif_rotation=exif_rotation, needs_names=listed is not None)
    except OSError as error:
        raise UserError(
            f"Cannot load {name}: {error}.\n"
            "Check the path, its permissions and the free disk space, or point --config.data.dir somewhere else."
        ) from error
    if name == "custom" or name not in DATASETS:
        data = data.with_notes(*content_notes(data, split))
    if not strict:
        data = dataclasses.replace(data, unrounded=None)
    elif refusal := next((note.refusal for note in data.notes if note.refusal), ""):
        raise UserError(refusal)
    elif data.order_is_ambiguous:
        # Only the caller knows whether the weights leave the order in doubt, so that needs no note.
        data = relabelled(data, data.class_names, "numeric")
    is_official = name != "custom" and not any(note.kind in ("size", "unofficial") for note in data.notes)
    data = dataclasses.replace(_in_class_order(data, class_names, class_order), is_official=is_official)
    if isinstance(data.images, StreamedImages):
        data = dataclasses.replace(data, images=dataclasses.replace(data.images, exif_rotation=exif_rotation))
    return data if listed is None else image_lists.select(data, listed)


def _in_class_order(data: Split, class_names: Sequence[str] | None, chosen: ClassOrder | None) -> Split:
    """Relabels `data` to follow the `chosen` order and a stored run's `class_names`, which must agree."""
    is_chosen = chosen is not None and data.order_is_ambiguous
    if is_chosen:
        data = relabelled(data, data.class_names if chosen == "numeric" else sorted(data.class_names), chosen)
    if not class_names or tuple(class_names) == data.class_names or sorted(class_names) != sorted(data.class_names):
        return data
    if is_chosen:
        raise UserError(
            f"data.class_order is {chosen!r} ({some_of(data.class_names)}), but this run's network has its classes "
            f"in another order ({some_of(class_names)}).\nUnset data.class_order, or start a new run."
        )
    return relabelled(data, class_names)


def resolve_directory(directory: str, *, downloads: bool = True) -> Path:
    """Returns the absolute path that `data.dir` stands for, or raises UserError if it is given and does not exist.

    `downloads` says whether the error may suggest creating the folder to have the data downloaded into it.
    """
    refuse_url("data.dir", directory)
    # TFDS's rule for its default, repeated here because importing TFDS takes seconds.
    typed = directory or os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"
    path = Path(os.path.expanduser(typed)).absolute()  # noqa: PTH111 (Path's raises on "~nobody-known")
    if directory and not path.exists():
        advice = ", or create that folder to have the data downloaded into it" if downloads else ""
        raise UserError(f"data.dir is {directory!r}, but {path} does not exist.\nCorrect --config.data.dir{advice}.")
    return path
