"""Names the data sets that `data.name` can choose, and loads a split of one."""

import functools
import os
from collections.abc import Callable
from pathlib import Path

from arobust.data.datasets.cifar import load_cifar
from arobust.data.datasets.cifar_editions import CIFAR10, CIFAR100, Cifar
from arobust.data.datasets.custom import LAYOUTS, load_custom
from arobust.data.datasets.digits import load_digits
from arobust.data.datasets.imagenet import load_imagenet
from arobust.data.datasets.imagenette import load_imagenette
from arobust.data.split import Split, SplitName
from arobust.errors import UserError, unknown

_SPLITS: tuple[SplitName, ...] = ("train", "test")


def _load_cifar(cifar: Cifar, directory: str, split: SplitName) -> Split:
    return load_cifar(cifar, resolve_directory(directory), split)


def _load_custom(directory: str, split: SplitName) -> Split:
    if not directory:
        raise UserError(f"The data set 'custom' needs your images.\nPoint --config.data.dir at {LAYOUTS}.")
    return load_custom(resolve_directory(directory, downloads=False), split)


DATASETS: dict[str, Callable[[str, SplitName], Split]] = {
    "cifar10": functools.partial(_load_cifar, CIFAR10),
    "cifar100": functools.partial(_load_cifar, CIFAR100),
    "imagenette": lambda directory, split: load_imagenette(resolve_directory(directory), split),
    "imagenet": lambda directory, split: load_imagenet(resolve_directory(directory, downloads=False), split),
    "digits": load_digits,
    "custom": _load_custom,
}


def load_split(name: str, directory: str, split: SplitName) -> Split:
    """A split of the data set `name`, downloaded first if need be.

    `directory` is the data set's own folder or archive, or the folder that holds it; "" is TFDS's default.
    """
    if name not in DATASETS:
        raise unknown("data set", name, DATASETS)
    if split not in _SPLITS:
        raise unknown("split", split, _SPLITS)
    try:
        return DATASETS[name](directory, split)
    except OSError as error:
        raise UserError(
            f"Cannot load {name}: {error}.\n"
            "Check the path, its permissions and the free disk space, or point --config.data.dir somewhere else."
        ) from error


def resolve_directory(directory: str, *, downloads: bool = True) -> Path:
    # TFDS's rule for its default, repeated here because importing TFDS takes seconds.
    typed = directory or os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"
    path = Path(os.path.expanduser(typed)).absolute()  # noqa: PTH111 (Path's raises on "~nobody-known")
    if directory and not path.exists():
        advice = ", or create that folder to have the data downloaded into it" if downloads else ""
        raise UserError(f"data.dir is {directory!r}, but {path} does not exist.\nCorrect --config.data.dir{advice}.")
    return path
