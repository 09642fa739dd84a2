"""Finding, reading and writing the directories of tensorflow-datasets (TFDS), without TensorFlow."""

import contextlib
import io
import logging
import re
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from arobust.errors import UserError

T = TypeVar("T")

_NOTES_FILE = "arobust_notes.txt"


def find(path: Path, name: str) -> Path | None:
    """The newest prepared version of `name`. `path` is TFDS's root, the data set's folder or a version's."""
    if (path / "dataset_info.json").is_file():
        return path
    folder = path if path.name == name and not (path / name).is_dir() else path / name
    # The pattern leaves out the "incomplete" folders of an interrupted preparation.
    versions = [p for p in folder.glob("*") if re.fullmatch(r"\d+\.\d+\.\d+", p.name) and any(p.glob("*"))]
    return max(versions, key=lambda p: [int(part) for part in p.name.split(".")], default=None)


def read_examples(version: Path, name: str, split: str, decode: Callable[[Any], T]) -> list[T]:
    """`decode` of each example's features (a protobuf map), in TFDS's stored order, which is shuffled."""
    with _quiet():
        import tensorflow_datasets as tfds
        from tensorflow_datasets.proto import tf_example_pb2

        with _blame(version):
            info = tfds.builder_from_directory(version).info
            if info.name != name:
                raise UserError(f"{version} holds {info.name}, not {name}. Correct --config.data.dir.")
            shards = list(zip(info.splits[split].filepaths, info.splits[split].shard_lengths, strict=True))
    examples = []
    for shard, length in shards:
        with _blame(Path(shard), version):
            records = _read_records(Path(shard))
            if len(records) != length:
                raise ValueError(f"it has {len(records):,} of its {length:,} examples")
            for record in records:
                examples.append(decode(tf_example_pb2.Example.FromString(record).features.feature))
    return examples


def read_notes(version: Path) -> tuple[str, ...]:
    path = version / _NOTES_FILE
    return tuple(path.read_text(encoding="utf-8").splitlines()) if path.is_file() else ()


def prepare(make_builder: Callable[[Path], Any], scratch: Path, root: Path, notes: tuple[str, ...]) -> Path:
    """Runs a builder in `scratch` and moves the result under `root`: it appears whole or not at all."""
    with _quiet():
        import tensorflow_datasets as tfds

        builder = make_builder(scratch)
        builder.download_and_prepare(
            file_format="array_record",  # writing TFRecord needs TensorFlow
            download_config=tfds.download.DownloadConfig(try_download_gcs=False),
        )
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


def _read_records(shard: Path) -> list[bytes]:
    if not shard.is_file():
        raise ValueError("it is missing")
    if ".tfrecord" in shard.name:
        return list(_tfrecords(shard.read_bytes()))
    if ".array_record" not in shard.name:
        raise ValueError("only ArrayRecord and TFRecord files are supported")
    from array_record.python.array_record_module import ArrayRecordReader

    with contextlib.closing(ArrayRecordReader(str(shard))) as reader:
        return reader.read_all()


def _tfrecords(content: bytes) -> Iterator[bytes]:
    """A record is an 8-byte length, its 4-byte CRC, the data and its CRC.

    The standard library has no CRC-32C, so damage is left for the decoder and the fingerprint to find.
    """
    header = struct.Struct("<Q4x")
    offset = 0
    while offset < len(content):
        start = offset + header.size
        length = header.unpack_from(content, offset)[0] if start <= len(content) else 0
        offset = start + length + 4
        if offset > len(content):
            raise ValueError("it is truncated")
        yield content[start : start + length]


@contextlib.contextmanager
def _blame(path: Path, version: Path | None = None) -> Iterator[None]:
    """Names the file at fault. TFDS, protobuf, ArrayRecord and Pillow share no narrower exception."""
    try:
        yield
    except (UserError, ImportError):
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0][:200].rstrip(".")
        raise UserError(
            f"Cannot read {path}: {reason}.\n"
            f"Delete {version or path} to have it prepared again, or point --config.data.dir at another copy."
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
