"""Reads records from the two file formats of tensorflow-datasets, TFRecord and ArrayRecord, without TensorFlow.

A record's position is its byte offset in TFRecord and its number in ArrayRecord. A damaged file may raise any
exception, and the caller adds the file's name.
"""

import contextlib
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from arobust.errors import UserError

# A TFRecord is an 8-byte length, its CRC, the data and its CRC. The standard library has no CRC-32C, so damage is left
# for the decoder and the fingerprint to find.
_HEADER = struct.Struct("<Q4x")
_CRC_BYTES = 4
_RECORDS_AT_ONCE = 256


def scan(shard: Path) -> Iterator[tuple[int, bytes]]:
    """Yields the position and the bytes of every record in a shard, without holding the whole shard in memory."""
    if _is_tfrecord(shard):
        size = shard.stat().st_size
        with shard.open("rb") as file:
            while (position := file.tell()) < size:
                yield position, _next_tfrecord(file, size)
        return
    with _array_record(shard, "") as reader:
        count = reader.num_records()
        for start in range(0, count, _RECORDS_AT_ONCE):
            yield from enumerate(reader.read(start, min(start + _RECORDS_AT_ONCE, count)), start)


def read(shard: Path, position: int) -> bytes:
    """Returns the record at `position`. The shard is opened anew each time, since a thousand cannot all stay open."""
    if _is_tfrecord(shard):
        with shard.open("rb") as file:
            file.seek(position)
            return _next_tfrecord(file, shard.stat().st_size)
    with _array_record(shard, "readahead_buffer_size:0,max_parallelism:0") as reader:
        return reader.read([position])[0]


def _is_tfrecord(shard: Path) -> bool:
    if not shard.is_file():
        raise ValueError("it is missing")
    if ".tfrecord" not in shard.name and ".array_record" not in shard.name:
        raise ValueError("only the file formats ArrayRecord and TFRecord are supported")
    return ".tfrecord" in shard.name


def _next_tfrecord(file: BinaryIO, size: int) -> bytes:
    header = file.read(_HEADER.size)
    if len(header) < _HEADER.size or file.tell() + (length := _HEADER.unpack(header)[0]) + _CRC_BYTES > size:
        raise ValueError("it is truncated")
    record = file.read(length)
    file.read(_CRC_BYTES)
    return record


def _array_record(shard: Path, options: str) -> contextlib.closing[Any]:
    try:
        from array_record.python.array_record_module import ArrayRecordReader
    except ImportError as error:
        raise UserError(
            f"{shard} is an ArrayRecord file, and the package that reads those is not installed.\n"
            "Run `pip install array-record`, or on Windows, which it does not support, use a TFRecord copy."
        ) from error

    return contextlib.closing(ArrayRecordReader(str(shard), options, file_reader_buffer_size=2**15))
