"""Finding, reading and writing the directories of tensorflow-datasets (TFDS), without TensorFlow."""

import contextlib
import io
import logging
import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from arobust.data.datasets.download import Download, DownloadError, fetch
from arobust.data.formats import tfds_records
from arobust.errors import UserError

T = TypeVar("T")

# Makes a TFDS builder that writes under the given folder.
BuilderFactory = Callable[[Path], Any]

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


def download_and_prepare(title: str, download: Download, root: Path, read: Callable[[Path], BuilderFactory]) -> Path:
    """Prepares a data set under `root`, and returns its version's folder.

    `read` checks the downloaded archive, and may put files beside it.
    """
    root.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".arobust-download-", dir=root) as name:
        archive = Path(name) / download.name
        try:
            notes = fetch(download, archive)
            make_builder = read(archive)
        except (DownloadError, UserError) as error:
            reason = str(error).partition("\n")[0].replace(str(archive), archive.name).rstrip(".")
            raise UserError(
                f"{title} is not in {root}, and downloading {download.url} failed: {reason}.\n"
                "If you have a copy (a folder, an archive or a TFDS directory), pass --config.data.dir=PATH.\n"
                "To try arobust without a download, use --config=quickstart."
            ) from error
        print(f"Preparing {title} in {root}. This is done once.", file=sys.stderr)
        return _prepare(make_builder, archive.parent, root, notes)


def _prepare(make_builder: BuilderFactory, scratch: Path, root: Path, notes: tuple[str, ...]) -> Path:
    """Runs a builder in `scratch` and moves the result under `root`: it appears whole or not at all."""
    with _quiet():
        import tensorflow_datasets as tfds
        from tensorflow_datasets.core import shuffle

        builder = make_builder(scratch)
        # Past this size TFDS shuffles on disk, which needs TensorFlow. Imagenette is a little larger.
        limit, shuffle.MAX_MEM_BUFFER_SIZE = shuffle.MAX_MEM_BUFFER_SIZE, sys.maxsize
        try:
            builder.download_and_prepare(
                file_format="array_record",  # writing TFRecord needs TensorFlow
                download_config=tfds.download.DownloadConfig(try_download_gcs=False),
            )
        finally:
            shuffle.MAX_MEM_BUFFER_SIZE = limit
    built = Path(builder.data_dir)
    if notes:
        (built / _NOTES_FILE).write_text("\n".join(notes) + "\n", encoding="utf-8")
    version = root / built.relative_to(scratch)
    version.parent.mkdir(parents=True, exist_ok=True)
    try:
        built.rename(version)
    except OSError:
        if not (version / "dataset_info.json").is_file():  # else another process got there first
            raise
    return version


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
