"""Names the data sets that `data.name` can choose, and loads a split of one."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from arobust.data import image_lists
from arobust.data.datasets import tfds
from arobust.data.datasets.cifar import load_cifar
from arobust.data.datasets.cifar_editions import CIFAR10, CIFAR100
from arobust.data.datasets.custom import LAYOUTS, load_custom
from arobust.data.datasets.digits import load_digits
from arobust.data.datasets.imagenet import load_imagenet
from arobust.data.datasets.imagenette import load_imagenette
from arobust.data.formats.image_index import StreamedImages, relabelled
from arobust.data.plausibility import content_notes
from arobust.data.split import Split, SplitName
from arobust.errors import UserError, unknown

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
    image_list: str = "",
    exif_rotation: bool = True,
) -> Split:
    """Loads a split of a data set, downloading it first if need be.

    Args:
        name: A key of `DATASETS`, or `tfds:NAME`.
        directory: The data set's own folder or archive, or the folder that holds it. "" is TFDS's default folder.
        split: "train" or "test".
        class_names: The classes of a stored run. If they are this split's in another order, it is relabelled to match,
            and class folders are read in that order. If they are other classes, the split is returned as it is.
        image_list: A text file of lines such as "n09468604/ILSVRC2012_val_00015253.JPEG", which chooses the test
            split's images and their order. The training split ignores it.
        exif_rotation: Whether image files are turned upright as their EXIF data says.

    >>> load_split("digits", "", "test").images.shape
    (500, 8, 8, 3)
    """
    check_name(name)
    if split not in _SPLITS:
        raise unknown("split", split, _SPLITS)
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
    if class_names and tuple(class_names) != data.class_names and sorted(class_names) == sorted(data.class_names):
        data = relabelled(data, class_names)
    if isinstance(data.images, StreamedImages):
        data = dataclasses.replace(data, images=dataclasses.replace(data.images, exif_rotation=exif_rotation))
    return data if listed is None else image_lists.select(data, listed)


def resolve_directory(directory: str, *, downloads: bool = True) -> Path:
    """Returns the absolute path that `data.dir` stands for, or raises UserError if it is given and does not exist.

    `downloads` says whether the error may suggest creating the folder to have the data downloaded into it.
    """
    # TFDS's rule for its default, repeated here because importing TFDS takes seconds.
    typed = directory or os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"
    path = Path(os.path.expanduser(typed)).absolute()  # noqa: PTH111 (Path's raises on "~nobody-known")
    if directory and not path.exists():
        advice = ", or create that folder to have the data downloaded into it" if downloads else ""
        raise UserError(f"data.dir is {directory!r}, but {path} does not exist.\nCorrect --config.data.dir{advice}.")
    return path
