"""Finds the directories that tensorflow-datasets (TFDS) has prepared, and reads their metadata and records."""

import contextlib
import dataclasses
import fnmatch
import io
import json
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from arobust.data.formats import tfds_records
from arobust.data.split import Note
from arobust.errors import UserError
from arobust.runtime import text_files

T = TypeVar("T")

# arobust 0.1.0 left this file in the directories that it prepared from a mirror's archive.
_NOTES_FILE = "arobust_notes.txt"
# The keys under which the metadata names a feature's Python class, and the package of the classes that TFDS ships.
_CLASS_KEYS = ("pythonClassName", "python_class_name", "type")
_OWN_FEATURES = "tensorflow_datasets.core.features."


@dataclasses.dataclass(frozen=True)
class Description:
    """Holds what the metadata in one version's `folder` says about an image classification set.

    `splits` gives each split's shards (its files), with the number of examples in each. `image_size` is the height
    and width, with 0 for a side that varies.
    """

    folder: Path
    name: str
    config: str
    version: str
    splits: Mapping[str, dict[Path, int]]
    image_key: str
    label_key: str
    image_size: tuple[int, int]
    class_names: tuple[str, ...]

    def shards(self, split: str) -> dict[Path, int]:
        """Returns the shards of `split`, or raises UserError if it has no examples."""
        with _naming_errors(self.folder):
            if split not in self.splits:
                raise ValueError(f"it has no {split} examples")
        return self.splits[split]

    def label(self, features: Any) -> int:
        """Returns an example's label as it is stored, which is -1 in an unlabelled split."""
        if self.image_key not in features or self.label_key not in features:
            raise ValueError("its examples lack an image or a label")
        return features[self.label_key].int64_list.value[0]

    def image_and_label(self, features: Any) -> tuple[bytes, int]:
        """Returns an example's image, still encoded, and its label, which must be that of a class."""
        if not 0 <= (label := self.label(features)) < len(self.class_names):
            raise ValueError(f"it has the label {label}, outside 0 to {len(self.class_names) - 1}")
        return features[self.image_key].bytes_list.value[0], label


def find(path: Path, name: str, configs: Sequence[str] = (), version: str = "*") -> Path | None:
    """Returns the folder of the newest prepared version of `name` that matches the wildcard pattern `version`.

    `configs` are tried in order. `path` is TFDS's root, or the folder of the data set, of a config or of a version.
    """
    if (path / "dataset_info.json").is_file():
        return path
    folder = path if path.name in (name, *configs) and not (path / name).is_dir() else path / name
    for parent in (*(folder / config for config in configs), folder):
        # The pattern leaves out the "incomplete" folders of an interrupted preparation.
        versions = [p for p in parent.glob("*") if re.fullmatch(r"\d+\.\d+\.\d+", p.name) and any(p.glob("*"))]
        if versions := [p for p in versions if fnmatch.fnmatch(p.name, version)]:
            return max(versions, key=lambda p: [int(part) for part in p.name.split(".")])
    return None


def describe(folder: Path, name: str) -> Description:
    """Reads the metadata in a version's `folder`, which must hold the data set `name`."""
    with _quiet():
        import tensorflow_datasets as tfds

        with _naming_errors(folder):
            _refuse_foreign_classes(folder)
            info = tfds.builder_from_directory(folder).info
            if info.name != name:
                raise UserError(f"{folder} holds {info.name}, not {name}. Correct --config.data.dir.")
            image_key, label_key = image_and_label_keys(info)
            height, width = (side or 0 for side in info.features[image_key].shape[:2])
            return Description(
                folder=folder,
                name=name,
                config=info.config_name or "",
                version=str(info.version),
                splits={
                    str(split): dict(zip(map(Path, files.filepaths), files.shard_lengths, strict=True))
                    for split, files in info.splits.items()
                    if files.num_examples
                },
                image_key=image_key,
                label_key=label_key,
                image_size=(height, width),
                class_names=tuple(info.features[label_key].names),
            )


def image_and_label_keys(info: Any) -> tuple[str, str]:
    """Returns which features of a `tfds.core.DatasetInfo` are the image and the class, or raises UserError.

    Among several, it takes those that TFDS marks as supervised, and else those named "image" and "label".
    """
    import tensorflow_datasets as tfds

    features = dict(info.features.items()) if isinstance(info.features, tfds.features.FeaturesDict) else {}
    # TFDS stores a floating-point image as the bytes of an RGBA picture, which would decode to noise.
    images = [k for k, f in features.items() if isinstance(f, tfds.features.Image) and np.dtype(f.np_dtype).kind == "u"]
    labels = [k for k, f in features.items() if isinstance(f, tfds.features.ClassLabel) and f.num_classes]
    supervised = (info.supervised_keys or ("image", "label"))[:2]
    keys: list[str] = []
    for candidates, marked, usual in zip((images, labels), supervised, ("image", "label"), strict=True):
        keys += [key for key in (marked, usual) if key in candidates][:1] or candidates
    if not images or not labels or len(keys) != 2:
        raise UserError(
            f"{info.name} does not have one image and one class label for each example. "
            f"Its features are: {', '.join(features) or 'not named'}.\nChoose an image classification set."
        )
    return keys[0], keys[1]


def read_shard(shard: Path, length: int, decode: Callable[[Any], T]) -> dict[int, T]:
    """Applies `decode` to each example of a shard, and returns the results by position. There must be `length`."""
    with _naming_errors(shard, shard.parent):
        examples = {position: decode(_features(record)) for position, record in tfds_records.scan(shard)}
        if len(examples) != length:
            raise ValueError(f"it has {len(examples):,} of its {length:,} examples")
    return examples


def read_example(shard: Path, position: int, decode: Callable[[Any], T]) -> T:
    """Returns `decode` of the features of the example at `position` in a shard."""
    with _naming_errors(shard, shard.parent):
        return decode(_features(tfds_records.read(shard, position)))


def read_notes(version: Path) -> tuple[Note, ...]:
    """Returns the notes that were stored when the folder `version` was prepared."""
    path = version / _NOTES_FILE
    lines = text_files.read_lines(path, "the notes") if path.is_file() else []
    return tuple(Note("unofficial", line) for line in lines)


def _refuse_foreign_classes(folder: Path) -> None:
    """Raises if the metadata in `folder` names a class from outside TFDS, whose module TFDS would import and so run."""

    def check(fields: list[tuple[str, Any]]) -> None:
        for key, value in fields:
            if not isinstance(value, str):
                continue
            if key in _CLASS_KEYS and "." in value and not value.startswith(_OWN_FEATURES):
                raise UserError(
                    f"Reading {folder} would import {value[:200]!r}, which is not one of TFDS's own features.\n"
                    "Prepare the data set with those alone, or save its images in class folders or an .npz file."
                )
            with contextlib.suppress(json.JSONDecodeError):  # A feature's content may be JSON within a string.
                json.loads(value, object_pairs_hook=check)

    for path in (folder / "dataset_info.json", folder / "features.json"):
        if path.exists():
            json.loads(path.read_text(encoding="utf-8"), object_pairs_hook=check)


def _features(record: bytes) -> Any:
    """Parses a record into the protobuf map of its example's features."""
    from tensorflow_datasets.proto import tf_example_pb2

    return tf_example_pb2.Example.FromString(record).features.feature


@contextlib.contextmanager
def _naming_errors(path: Path, version: Path | None = None) -> Iterator[None]:
    """Turns any exception into a UserError that names `path`. TFDS, protobuf and Pillow raise many kinds."""
    try:
        yield
    except (UserError, ImportError):
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0][:200].rstrip(".")
        raise UserError(
            f"Cannot read {path}: {reason}.\n"
            f"Delete {version or path} and prepare it again, or point --config.data.dir at another copy."
        ) from error


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Holds back TFDS's log lines, prints and progress bars."""
    import absl.logging

    logger: logging.Logger = absl.logging.get_absl_logger()
    was_disabled, logger.disabled = logger.disabled, True
    # absl gives the root logger a handler if it has none, which would change the caller's logging.
    placeholder = logging.NullHandler()
    logging.root.addHandler(placeholder)
    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.root.removeHandler(placeholder)
        logger.disabled = was_disabled
