"""Copies a URL into a file over an unreliable connection, continuing from whatever the file already holds.

tenacity does the retrying. TFDS's downloader is not used because it neither resumes nor has a time limit.
A URL may hold a token, and urllib's errors and a server's answers may quote it, so none is repeated or chained here.
"""

import base64
import http.client
import logging
import re
import sys
import urllib.error
import urllib.parse
import urllib.request
from http import HTTPStatus
from pathlib import Path

import tenacity
from tqdm import tqdm

logger = logging.getLogger(__name__)

# How long the server may be silent: until the first new bytes, when this machine may simply be offline, and after them.
FIRST_TIMEOUT_SECONDS = 20.0
TIMEOUT_SECONDS = 90.0
FIRST_WAIT_SECONDS = 0.5

_NETWORK_ERRORS = (OSError, http.client.HTTPException)
_BAD_URL = "the address is not a usable URL, such as https://example.org/data"


class DownloadError(Exception):
    """A download failed. The message gives only the reason, and the caller adds the file and the next step."""


class _Interrupted(DownloadError):
    """A download failed in a way that another attempt may get past."""


def resume(url: str, partial: Path, official_size: int) -> None:
    """Appends to `partial` what it lacks of the file at `url`. On DownloadError, the bytes received so far are kept.

    `official_size` is the expected size. A mirror's file may differ from it, but not be twice as large.
    """
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(_Interrupted),
        stop=tenacity.stop_after_attempt(3) | tenacity.stop_after_delay(30),
        wait=tenacity.wait_exponential(FIRST_WAIT_SECONDS, max=30),
        reraise=True,
    )
    is_complete = retrying(_advance, url, partial, official_size, FIRST_TIMEOUT_SECONDS)
    # Each call counts its attempts afresh, so a download goes on for as long as it brings new bytes.
    retrying = retrying.copy(stop=tenacity.stop_after_attempt(10))
    while not is_complete:
        is_complete = retrying(_advance, url, partial, official_size, TIMEOUT_SECONDS)


def size_of(partial: Path) -> int:
    """Returns the number of bytes downloaded so far."""
    return partial.stat().st_size if partial.is_file() else 0


def _advance(url: str, partial: Path, official_size: int, timeout: float) -> bool:
    """Makes one request, and returns whether it completed the file. Raises if it broke off without adding to it."""
    have = size_of(partial)
    try:
        _request_rest(url, partial, official_size, timeout)
    except _Interrupted as error:
        logger.info("The download stopped at %.1f MB (%s).", size_of(partial) / 1e6, error)
        if size_of(partial) <= have:  # A server that ignores Range may send the same bytes for ever.
            raise
        return False
    return True


def _request_rest(url: str, partial: Path, official_size: int, timeout: float) -> None:
    have = size_of(partial)
    try:
        response = urllib.request.urlopen(_request(url, have), timeout=timeout)
    except urllib.error.HTTPError as error:
        error.close()
        if error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE and have:
            return  # The server has nothing beyond what we hold. The caller's checksum tells whether that is right.
        is_temporary = error.code >= 500 or error.code in (408, 429)
        reason = f"HTTP Error {error.code} {http.client.responses.get(error.code, '')}".strip()
        raise (_Interrupted if is_temporary else DownloadError)(reason) from None
    except (ValueError, http.client.InvalidURL):
        raise DownloadError(_BAD_URL) from None
    except _NETWORK_ERRORS as error:
        raise _Interrupted(_reason(error)) from None
    with response:
        start, total = _extent(response)
        if start > have:
            raise DownloadError(f"the server sent the file from byte {start:,}, not from byte {have:,}")
        end = _receive(response, partial, start, total, official_size)
    # Without an announced length, a dropped connection looks like the end. Asking again tells them apart.
    if end < total or (not total and have < end < official_size):
        raise _Interrupted(f"the connection closed after {end:,} of {total or official_size:,} bytes")


def _request(url: str, start: int) -> urllib.request.Request:
    """Returns the request for a file from byte `start` on, with any user and password of `url` in a header."""
    parts = urllib.parse.urlsplit(url)
    request = urllib.request.Request(url, headers={"Range": f"bytes={start}-"} if start else {})
    if "@" in parts.netloc and parts.scheme in ("http", "https"):
        # urllib would take them for a part of the host's name, and send them to the name server.
        request.full_url = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
        login = urllib.parse.unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
        request.add_unredirected_header("Authorization", f"Basic {base64.b64encode(login).decode()}")
    return request


def _receive(response: http.client.HTTPResponse, partial: Path, start: int, total: int, official_size: int) -> int:
    """Writes the response's body from byte `start` of the file on, and returns the position that it reached."""
    interval = 0.2 if sys.stderr.isatty() else 30  # A log file gets a line every half minute.
    bar = tqdm(total=total, initial=start, unit="B", unit_scale=True, leave=False, mininterval=interval, delay=1)
    partial.touch()
    with bar, partial.open("r+b") as file:
        file.seek(start)
        while chunk := _read(response):
            if file.tell() + len(chunk) > 2 * official_size:
                file.truncate(0)
                raise DownloadError(f"the file is far larger than the official {official_size:,} bytes")
            bar.update(file.write(chunk))
            file.flush()  # A killed process then keeps all that it received.
        if file.tell() == total:
            file.truncate()  # An earlier attempt may have left the end of a longer file.
        return file.tell()


def _extent(response: http.client.HTTPResponse) -> tuple[int, int]:
    """Returns the byte at which a response's body starts, and the whole file's size (0 if it is not announced)."""
    if response.status != HTTPStatus.PARTIAL_CONTENT:
        length = response.headers.get("Content-Length", "")
        return 0, int(length) if length.isdecimal() else 0
    if match := re.fullmatch(r"bytes (\d+)-\d+/(?:(\d+)|\*)", response.headers.get("Content-Range", "")):
        return int(match[1]), int(match[2] or 0)
    raise DownloadError("the server sent a part of the file without saying which")


def _read(response: http.client.HTTPResponse) -> bytes:
    """Returns the bytes that have arrived. `read` would wait for a full block, and lose it on a timeout."""
    try:
        return response.read1(2**16)
    except _NETWORK_ERRORS as error:
        raise _Interrupted(_reason(error)) from None


def _reason(error: Exception) -> str:
    """Returns the operating system's words for what went wrong, which hold no URL, or else the kind of error."""
    cause = error.reason if isinstance(error, urllib.error.URLError) else error
    if isinstance(cause, OSError):
        return cause.strerror or str(cause) or type(cause).__name__
    return _BAD_URL if isinstance(cause, str) else type(cause).__name__
