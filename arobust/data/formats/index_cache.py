"""What is slow to derive from large data files, kept in the user's cache folder: data folders are often read-only."""

import contextlib
import hashlib
import os
import sys
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from arobust.runtime import files

# Smaller sources are scanned in about a second.
MIN_SOURCE_BYTES = 256 * 2**20
# Raise this when what is stored changes its meaning.
_FORMAT = 1


def path_for(sources: Sequence[Path], suffix: str) -> Path:
    """Where to keep something made from `sources`. Any change to one of them gives another place."""
    state = [(str(source.resolve()), source.stat().st_size, source.stat().st_mtime_ns) for source in sources]
    key = hashlib.sha256(ascii((_FORMAT, state)).encode()).hexdigest()[:16]
    return files.cache_folder() / "data" / f"{sources[0].name}-{key}{suffix}"


@contextlib.contextmanager
def writing(path: Path) -> Iterator[Path]:
    """A place to write `path`'s content, which appears whole or not at all, however many processes write it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def index(sources: Sequence[Path], scan: Callable[[], np.ndarray]) -> np.ndarray:
    """The result of `scan`, which reads `sources`, from the cache if it is there."""
    if not all(map(Path.is_file, sources)) or sum(source.stat().st_size for source in sources) < MIN_SOURCE_BYTES:
        return scan()
    path = path_for(sources, ".npy")
    with contextlib.suppress(OSError, ValueError, EOFError):
        return np.load(path)
    print(f"Indexing {os.path.commonpath(sources)}. This is done once.", file=sys.stderr)
    result = scan()
    with contextlib.suppress(OSError), writing(path) as draft:  # Without a cache, the next start is only slower.
        np.save(draft, result)
    return result
