"""Fetching a published archive, or failing within seconds.

TFDS's own downloader is not used because it has no time limit: a server that never answers would hang it.
"""

import dataclasses
import hashlib
import http.client
import os
import threading
import urllib.request
from concurrent.futures import Future
from pathlib import Path

from tqdm import tqdm

MIRROR_VARIABLE = "AROBUST_DATA_MIRROR"
TIMEOUT_SECONDS = 8.0


class DownloadError(Exception):
    """The message is the reason alone, for the caller to put in context."""


@dataclasses.dataclass(frozen=True)
class Download:
    """A file as its publisher serves it."""

    base_url: str
    name: str
    size: int
    sha256: str

    @property
    def url(self) -> str:
        return f"{(_mirror() or self.base_url).rstrip('/')}/{self.name}"


def fetch(download: Download, destination: Path) -> tuple[str, ...]:
    """Writes the file to `destination`. Returns a note if a mirror's file is not the official one."""
    try:
        with _open(download.url) as response:
            sha256 = _save(download, response, destination)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise DownloadError(str(error).strip() or type(error).__name__) from error
    if sha256 == download.sha256:
        return ()
    if not _mirror():
        raise DownloadError("the file does not have the published checksum")
    # Mirrors repack archives. The URL is left out: notes get shared, and it may hold a token.
    return (f"{download.name} came from a mirror and does not have the official checksum.",)


def _mirror() -> str:
    return os.environ.get(MIRROR_VARIABLE, "")


def _open(url: str) -> http.client.HTTPResponse:
    """A socket's timeout does not cover the name lookup and restarts for each address, hence the thread."""
    response: Future[http.client.HTTPResponse] = Future()

    def connect() -> None:
        try:
            response.set_result(urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS))
        except Exception as error:
            response.set_exception(error)

    threading.Thread(target=connect, daemon=True).start()
    try:
        return response.result(TIMEOUT_SECONDS)
    except TimeoutError:
        raise DownloadError(f"no answer in {TIMEOUT_SECONDS:g} seconds") from None


def _save(download: Download, response: http.client.HTTPResponse, destination: Path) -> str:
    announced = int(response.headers.get("Content-Length", 0))
    digest, received = hashlib.sha256(), 0
    bar = tqdm(desc=download.name, total=announced, unit="B", unit_scale=True, leave=False, disable=None)
    with bar, destination.open("wb") as file:
        while chunk := response.read(2**16):
            received += len(chunk)
            if received > 2 * download.size:
                raise DownloadError(f"the file is far larger than the official {download.size:,} bytes")
            file.write(chunk)
            digest.update(chunk)
            bar.update(len(chunk))
    if received < announced:
        raise DownloadError(f"the connection closed after {received:,} of {announced:,} bytes")
    return digest.hexdigest()
