"""Downloads a data set's published archive once, checks it, and keeps it under its official name."""

import dataclasses
import logging
import os
from collections.abc import Callable
from pathlib import Path

from arobust.data import locks
from arobust.data.datasets import resumable_transfer
from arobust.data.datasets.resumable_transfer import DownloadError, size_of
from arobust.data.split import Note
from arobust.errors import UserError
from arobust.runtime import files

logger = logging.getLogger(__name__)

MIRROR_VARIABLE = "AROBUST_DATA_MIRROR"


@dataclasses.dataclass(frozen=True)
class Download:
    """Describes a file as its publisher serves it."""

    base_url: str
    name: str
    size: int
    sha256: str

    @property
    def url(self) -> str:
        """The file's address at the user's mirror, if one is set, or else at the publisher."""
        folder, mark, query = (_mirror() or self.base_url).partition("?")
        return f"{folder.rstrip('/')}/{self.name}{mark}{query}"

    @property
    def source(self) -> str:
        """What messages call the place of the file. They get shared, and any part of a mirror's URL may be a token."""
        return f"the mirror in {MIRROR_VARIABLE}" if _mirror() else self.base_url


def fetch(title: str, download: Download, folder: Path, check: Callable[[Path], None]) -> Path:
    """Downloads the archive of the data set `title` into `folder`, and returns its path.

    Mirrors repack archives, so a mirror's file with another checksum is accepted unless `check` raises UserError on it.
    """
    folder.mkdir(parents=True, exist_ok=True)
    archive = folder / download.name
    partial = folder / f"{download.name}.part"
    with locks.for_making(archive):
        if archive.is_file():
            return archive
        if archive.is_symlink():
            raise UserError(
                f"{archive} is a link to {archive.readlink()}, which does not exist.\nRepair or remove the link."
            )
        had = f", continuing from {size_of(partial) / 1e6:,.1f} MB" if size_of(partial) else ""
        megabytes = download.size / 1e6
        logger.info("Downloading %s (%.0f MB) from %s into %s%s.", title, megabytes, download.source, folder, had)
        try:
            is_official = _complete(download, partial, check)
        except (DownloadError, UserError) as error:
            raise _failure(title, download, partial, error) from error
        if is_official:
            _marker(archive).unlink(missing_ok=True)
        else:
            files.write_atomically(_marker(archive), str(size_of(partial)))
        partial.replace(archive)
    return archive


def notes(archive: Path) -> list[Note]:
    """Returns a note if `archive` was downloaded from a mirror and did not have the official checksum."""
    marker = _marker(archive)
    # The marker holds the file's size, so that it does not outlast a replacement of the archive.
    if marker.is_file() and marker.read_bytes() == b"%d" % archive.stat().st_size:
        return [Note("unofficial", f"{archive.name} came from a mirror and does not have the official checksum.")]
    return []


def _complete(download: Download, partial: Path, check: Callable[[Path], None]) -> bool:
    """Finishes and checks `partial`, and returns whether it is the official file. A wrong file is deleted."""
    inherited = size_of(partial)
    if inherited == download.size and files.sha256(partial) == download.sha256:
        return True
    resumable_transfer.resume(download.url, partial, download.size)
    try:
        if files.sha256(partial) == download.sha256:
            return True
        if not _mirror():
            raise DownloadError("the file does not have the published checksum")
        check(partial)
        return False
    except (DownloadError, UserError):
        partial.unlink()
        if not inherited:
            raise
    logger.info("The part downloaded earlier does not belong to this file. Starting again.")
    return _complete(download, partial, check)


def _failure(title: str, download: Download, partial: Path, error: Exception) -> UserError:
    reason = str(error).partition("\n")[0].replace(str(partial), download.name).rstrip(".")
    if kept := size_of(partial):
        advice = f"The {kept:,} bytes received are kept: run the same command again to continue."
    else:
        partial.unlink(missing_ok=True)
        advice = "To try arobust without a download, use --config=quickstart."
    return UserError(
        f"{title} is not in {partial.parent}, and downloading {download.name} from {download.source} failed: "
        f"{reason}.\n"
        f"If you have a copy (a folder, an archive or a TFDS directory), pass --config.data.dir=PATH.\n{advice}"
    )


def _marker(archive: Path) -> Path:
    return archive.with_name(f".{archive.name}.unofficial")


def _mirror() -> str:
    return os.environ.get(MIRROR_VARIABLE, "")
