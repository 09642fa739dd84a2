"""Reads images in place from tar archives. No member is ever extracted, so its name cannot direct a write."""

import contextlib
import gzip
import io
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import IO, BinaryIO

import numpy as np

from arobust.data.formats import index_cache
from arobust.data.formats.folder_or_archive import MAX_FILE_BYTES
from arobust.data.formats.image_decoding import is_hidden, is_image
from arobust.data.formats.image_index import StreamedImages, index_rows
from arobust.errors import UserError

# An image in an archive is read whole to check it, so fewer are checked than in folders. All of Imagenette is.
CHECKED_FILES = 15_000

_GZIP_MAGIC = b"\x1f\x8b"


def read(archives: Sequence[Path]) -> StreamedImages:
    """Lists the images in `archives`, and in the archives directly inside them.

    An image's class is its folder or inner archive. If it has neither, it is the archive's name without ".tar".
    """
    plain = [_seekable(archive) for archive in archives]

    def scan() -> np.ndarray:
        parts = [index_rows(0, [])]
        for number, (archive, path) in enumerate(zip(archives, plain, strict=True)):
            with _naming_errors(archive), path.open("rb") as file:
                parts.extend(_scan(file, archive, number, archive.stem))
        return np.concatenate(parts)

    sources = dict(zip(archives, plain, strict=True))

    def open_member(archive: Path, entry: np.void) -> BinaryIO:
        with sources[archive].open("rb") as file:
            file.seek(entry["position"])
            return io.BytesIO(file.read(entry["size"]))

    return StreamedImages(archives, index_cache.index(archives, scan), open_member)


def inner_archives(archive: Path) -> list[str]:
    """Returns the names, less ".tar", of the archives directly inside `archive`."""
    with _naming_errors(archive), tarfile.open(_seekable(archive), "r:") as tar:
        return [path.stem for _, path in _files(tar) if path.suffix == ".tar"]


def forget(archive: Path) -> None:
    """Deletes the decompressed copy and the index that `read` may have cached for `archive`."""
    for suffix in (".tar", ".npy"):
        with contextlib.suppress(OSError):
            index_cache.path_for([archive], suffix).unlink()


def _seekable(archive: Path) -> Path:
    """Returns `archive` if it is a plain tar, and otherwise a decompressed copy, since gzip cannot seek."""
    with archive.open("rb") as file:
        if file.read(len(_GZIP_MAGIC)) != _GZIP_MAGIC:
            return archive
    try:
        with _naming_errors(archive):
            return index_cache.decompressed(archive, ".tar", lambda: gzip.open(archive))
    except OSError as error:
        raise UserError(
            f"Cannot decompress {archive} into the cache: {error.strerror}.\n"
            "Set XDG_CACHE_HOME to a folder with room, or unpack the archive and point --config.data.dir at that."
        ) from error


def _scan(file: IO[bytes], archive: Path, number: int, top_class: str, start: int = 0) -> Iterator[np.ndarray]:
    """Yields the index rows of the tar `file`, which begins at byte `start` of `archive`."""
    rows = []
    with tarfile.open(fileobj=file, mode="r:") as tar:
        for member, path in _files(tar):
            if is_image(path.name):
                if member.size > MAX_FILE_BYTES:
                    raise UserError(f"{archive / path.name} has {member.size:,} bytes. Fetch the archive again.")
                folder = str(path.parent) if path.parent.name else top_class
                rows.append((folder, path.name, start + member.offset_data, member.size))
            elif path.suffix == ".tar" and not start and (inner := tar.extractfile(member)):
                yield from _scan(inner, archive, number, str(path.with_suffix("")), member.offset_data)
    yield index_rows(number, rows)


def _files(tar: tarfile.TarFile) -> Iterator[tuple[tarfile.TarInfo, PurePosixPath]]:
    """Yields the members that are ordinary, visible files, each with its path."""
    for member in tar:
        path = PurePosixPath(member.name)
        if member.isfile() and not member.issparse() and not any(map(is_hidden, path.parts)):
            yield member, path
    # tarfile takes a damaged or missing header for the end. The true end is a block of zeros.
    tar.fileobj.seek(tar.offset)
    if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError("no end marker")


@contextlib.contextmanager
def _naming_errors(archive: Path) -> Iterator[None]:
    try:
        yield
    except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise UserError(f"{archive} is truncated, damaged or not a tar archive. Fetch it again.") from error
