"""Loads any image classification set of tensorflow-datasets (TFDS), named as `tfds:NAME[/CONFIG][:VERSION]`."""

import contextlib
import dataclasses
import fnmatch
import importlib.util
import json
import re
from pathlib import Path

from arobust.data import locks
from arobust.data.datasets import tfds_preparation
from arobust.data.formats import tfds_directory, tfds_images
from arobust.data.formats.tfds_directory import Description
from arobust.data.split import Split, SplitName, some_of
from arobust.errors import UserError

PREFIX = "tfds:"

_NAME = re.compile(r"([A-Za-z]\w*)(?:/(\w[\w.+-]*))?(?::((?:\d+|\*)\.(?:\d+|\*)\.(?:\d+|\*)))?", re.ASCII)
# The TFDS splits that can serve as each of ours, best first.
_SPLITS: dict[SplitName, tuple[str, ...]] = {"train": ("train",), "test": ("test", "validation", "valid", "val", "dev")}


@dataclasses.dataclass(frozen=True)
class TfdsName:
    """Holds the parts of a TFDS name. `config` and `version` are empty if not given; `version` may hold wildcards."""

    dataset: str
    config: str
    version: str

    def __str__(self) -> str:
        return self.dataset + (self.config and f"/{self.config}") + (self.version and f":{self.version}")


def parse_name(name: str) -> TfdsName:
    """Splits a value of `data.name`, such as "tfds:cifar10_1/v6:1.1.0", into its parts."""
    if match := _NAME.fullmatch(name.removeprefix(PREFIX)):
        return TfdsName(*match.groups(""))
    raise UserError(
        f"{name!r} is not the name of a data set of tensorflow-datasets.\n"
        "Write tfds:NAME, tfds:NAME/CONFIG or tfds:NAME:VERSION, as in tfds:mnist or tfds:cifar10_1/v6:1.1.0."
    )


def load_tfds(name: TfdsName, path: Path, split: SplitName, *, exif_rotation: bool, needs_names: bool) -> Split:
    """Loads a split in TFDS's order and with TFDS's labels. The data set is first prepared in `path` if need be."""
    version = _find(name, path) or _prepare(name, path)
    description = tfds_directory.describe(version, name.dataset)
    is_other_version = not fnmatch.fnmatch(description.version, name.version or "*")
    if is_other_version or name.config not in ("", description.config):
        held = TfdsName(name.dataset, description.config, description.version)
        raise UserError(f"{version} holds {held}, not {name}.\nCorrect --config.data.name or --config.data.dir.")
    data = tfds_images.read_in_stored_order(
        description, _choose_split(description, split), exif_rotation=exif_rotation, needs_names=needs_names
    )
    return data.with_notes(*tfds_directory.read_notes(version))


def _find(name: TfdsName, path: Path) -> Path | None:
    config = name.config or _default_config(name.dataset, path)
    return tfds_directory.find(path, name.dataset, [config] if config else [], name.version or "*")


def _default_config(dataset: str, path: Path) -> str:
    """Returns the config meant by a name without one: that of `path`, else TFDS's default, else the only one."""
    folder = path / dataset
    if not folder.is_dir():
        if path.parent.name == dataset:
            return path.name
        folder = path if path.name == dataset else folder
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        return str(json.loads((folder / ".config/metadata.json").read_bytes())["default_config_name"])
    configs = {info.parents[1].name for info in folder.glob("*/*/dataset_info.json")}
    return configs.pop() if len(configs) == 1 else ""


def _prepare(name: TfdsName, root: Path) -> Path:
    if root.is_file():
        raise UserError(f"{root} is a file.\nPoint --config.data.dir at the folder of tensorflow-datasets.")
    if importlib.util.find_spec("tensorflow") is None:
        raise UserError(
            f"{PREFIX}{name} is not prepared in {root}{_what_is_prepared(root, name.dataset)}.\n"
            "Correct the name, point --config.data.dir at a prepared copy, or run `pip install tensorflow-cpu` "
            "to have it downloaded and prepared."
        )
    if name.dataset in (root.name, root.parent.name) and not (root / name.dataset).is_dir() and any(root.iterdir()):
        raise UserError(
            f"{PREFIX}{name} is not prepared in {root}, which is the data set's own folder.\n"
            "To have it prepared, point --config.data.dir at the folder above it that holds all of TFDS's data sets."
        )
    with locks.for_making(root / name.dataset):
        return _find(name, root) or tfds_preparation.prepare(name.dataset, name.config, name.version, root)


def _what_is_prepared(root: Path, dataset: str) -> str:
    """Returns a clause that lists the prepared copies in `root`: those of `dataset` if there are any, or else all."""
    infos = [*root.glob("*/*/dataset_info.json"), *root.glob("*/*/*/dataset_info.json")]
    names = sorted(f"{info.parents[1].relative_to(root).as_posix()}:{info.parent.name}" for info in infos)
    names = [name for name in names if name.startswith((f"{dataset}/", f"{dataset}:"))] or names
    return f", which has {some_of(names)}" if names else ""


def _choose_split(description: Description, split: SplitName) -> str:
    """Returns the name of the TFDS split that serves as `split`. A challenge's unlabelled test split is passed over."""
    for name in _SPLITS[split]:
        if name in description.splits and tfds_images.has_labels(description, name):
            return name
    advice = (
        "Use it to evaluate weights that were trained on other data."
        if split == "train"
        else "Save its images in class folders or an .npz file, and use --config.data.name=custom."
    )
    raise UserError(
        f"{description.folder} has no labelled split called {' or '.join(_SPLITS[split][:2])}. "
        f"Its splits are: {', '.join(description.splits)}.\n{advice}"
    )
