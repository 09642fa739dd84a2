"""Keeps what is slow to derive from large data files in the user's cache, as data folders are often read-only."""

import contextlib
import hashlib
import io
import os
import shutil
import sys
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np

from arobust.data import locks
from arobust.runtime import files

# Smaller sources are scanned in about a second.
MIN_SOURCE_BYTES = 256 * 2**20
# Raise this when what is stored changes its meaning.
_FORMAT = 1


def path_for(sources: Sequence[Path], suffix: str) -> Path:
    """Returns the cache path for something derived from `sources`. It changes if their paths, sizes or times do."""
    state = [(str(source.resolve()), source.stat().st_size, source.stat().st_mtime_ns) for source in sources]
    key = hashlib.sha256(ascii((_FORMAT, state)).encode()).hexdigest()[:16]
    return files.cache_folder() / "data" / f"{sources[0].name}-{key}{suffix}"


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[Path]:
    """Provides a temporary path that is renamed to `path` on success, so that nobody sees a half-written file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def decompressed(source: Path, suffix: str, open_stream: Callable[[], IO[bytes] | io.BufferedIOBase]) -> Path:
    """Returns a file in the cache with the bytes that `open_stream` decompresses from `source`, for random access."""
    with locks.for_making(path := path_for([source], suffix)):
        if not path.is_file():
            print(f"Decompressing {source} into {path}. This is done once.", file=sys.stderr)
            with open_stream() as stream, _writing(path) as temporary, temporary.open("wb") as file:
                shutil.copyfileobj(stream, file)
    return path


def index(sources: Sequence[Path], scan: Callable[[], np.ndarray]) -> np.ndarray:
    """Returns the index that `scan` makes by reading `sources`. For large sources, it is made once and cached."""
    if not all(map(Path.is_file, sources)) or sum(source.stat().st_size for source in sources) < MIN_SOURCE_BYTES:
        return scan()
    path = path_for(sources, ".npy")
    with locks.for_making(path):  # The tasks of one job would otherwise each read all of the sources.
        with contextlib.suppress(OSError, ValueError, EOFError):
            return np.load(path)
        print(f"Indexing {os.path.commonpath(sources)}. This is done once.", file=sys.stderr)
        result = scan()
        # If the cache cannot be written, the next start is only slower.
        with contextlib.suppress(OSError), _writing(path) as temporary:
            np.save(temporary, result)
    return result
