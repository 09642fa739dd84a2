"""Finding, reading and writing the directories of tensorflow-datasets (TFDS), without TensorFlow."""

import contextlib
import io
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from arobust.data.formats import tfds_records
from arobust.errors import UserError

T = TypeVar("T")

_NOTES_FILE = "arobust_notes.txt"


def find(path: Path, name: str, configs: Sequence[str] = ()) -> Path | None:
    """The newest prepared version of `name`, in the first of its `configs` that has one.

    `path` is TFDS's root, or the folder of the data set, of a config or of a version.
    """
    if (path / "dataset_info.json").is_file():
        return path
    folder = path if path.name in (name, *configs) and not (path / name).is_dir() else path / name
    for parent in (*(folder / config for config in configs), folder):
        # The pattern leaves out the "incomplete" folders of an interrupted preparation.
        versions = [p for p in parent.glob("*") if re.fullmatch(r"\d+\.\d+\.\d+", p.name) and any(p.glob("*"))]
        if versions:
            return max(versions, key=lambda p: [int(part) for part in p.name.split(".")])
    return None


def describe(version: Path, name: str, split: str) -> tuple[dict[Path, int], tuple[str, ...]]:
    """A split's shards with the number of examples in each, and the names of the labels."""
    with _quiet():
        import tensorflow_datasets as tfds

        with _naming_errors(version):
            info = tfds.builder_from_directory(version).info
            if info.name != name:
                raise UserError(f"{version} holds {info.name}, not {name}. Correct --config.data.dir.")
            if split not in info.splits or not info.splits[split].num_examples:
                raise ValueError(f"it has no {split} examples")
            shards = zip(map(Path, info.splits[split].filepaths), info.splits[split].shard_lengths, strict=True)
            return dict(shards), tuple(info.features["label"].names)


def read_shard(shard: Path, length: int, decode: Callable[[Any], T]) -> dict[int, T]:
    """By position, `decode` of each example's features. TFDS stores examples in a shuffled order."""
    with _naming_errors(shard, shard.parent):
        examples = {position: decode(_features(record)) for position, record in tfds_records.scan(shard)}
        if len(examples) != length:
            raise ValueError(f"it has {len(examples):,} of its {length:,} examples")
    return examples


def read_example(shard: Path, position: int, decode: Callable[[Any], T]) -> T:
    with _naming_errors(shard, shard.parent):
        return decode(_features(tfds_records.read(shard, position)))


def image_and_label(features: Any, classes: int) -> tuple[bytes, int]:
    """An example's image, still encoded, and its label."""
    if "image" not in features or "label" not in features:
        raise ValueError("its examples lack an image or a label")
    label = features["label"].int64_list.value[0]
    if not 0 <= label < classes:
        raise ValueError(f"it has the label {label}, outside 0 to {classes - 1}")
    return features["image"].bytes_list.value[0], label


def read_notes(version: Path) -> tuple[str, ...]:
    path = version / _NOTES_FILE
    return tuple(path.read_text(encoding="utf-8").splitlines()) if path.is_file() else ()


def _features(record: bytes) -> Any:
    """The protobuf map of an example's features."""
    from tensorflow_datasets.proto import tf_example_pb2

    return tf_example_pb2.Example.FromString(record).features.feature


@contextlib.contextmanager
def _naming_errors(path: Path, version: Path | None = None) -> Iterator[None]:
    """Names the file at fault. TFDS, protobuf, ArrayRecord and Pillow share no narrower exception."""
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
