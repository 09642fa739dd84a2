"""Reads whole files by name from a folder, or from a tar archive without extracting it."""

import tarfile
import zlib
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from arobust.errors import UserError

# Files are read whole, and a small archive can hold a huge one. CIFAR's largest has 155 MB.
MAX_FILE_BYTES = 256 * 2**20


def read_files(source: Path, names: Collection[str]) -> dict[str, bytes]:
    """Returns the contents of those of `names` that are in the folder `source`, or at any depth in the archive."""
    if not source.is_dir():
        return _read_archive(source, names)
    paths = [source / name for name in names if (source / name).is_file()]
    for path in paths:
        _check_size(path, path.stat().st_size)
    return {path.name: path.read_bytes() for path in paths}


def _read_archive(path: Path, names: Collection[str]) -> dict[str, bytes]:
    contents = {}
    with path.open("rb") as file:
        try:
            with tarfile.open(fileobj=file) as archive:
                for member in archive:
                    name = PurePosixPath(member.name).name
                    if name in names and member.isfile() and (stream := archive.extractfile(member)):
                        _check_size(path / name, member.size)
                        contents[name] = stream.read()
                # gzip checks its CRC only at the very end, where tarfile does not go.
                while archive.fileobj.read(2**20):
                    pass
        except (tarfile.TarError, zlib.error, EOFError, OSError) as error:
            raise UserError(f"{path} is truncated, damaged or not a .tar.gz archive. Fetch it again.") from error
    return contents


def _check_size(path: Path, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise UserError(f"{path} has {size:,} bytes, far more than the official file. Fetch it again.")
