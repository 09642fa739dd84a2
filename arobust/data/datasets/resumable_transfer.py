"""Copies a URL into a file over an unreliable connection, continuing from whatever the file already holds.

tenacity does the retrying. TFDS's downloader is not used because it neither resumes nor has a time limit.
"""

import dataclasses
import http.client
import logging
import re
import sys
import threading
import urllib.error
import urllib.request
from concurrent.futures import Future
from http import HTTPStatus
from pathlib import Path

import tenacity
from tqdm import tqdm

logger = logging.getLogger(__name__)

# The time allowed for a response to begin, and then for each pause within it.
ANSWER_SECONDS = 20.0
READ_SECONDS = 90.0
# The wait after a failure doubles from the first value to the longest, and starts over when new bytes arrive.
FIRST_WAIT_SECONDS = 0.5
_LONGEST_WAIT_SECONDS = 30.0
# The number of failures in a row, without new bytes, after which a transfer that has begun is given up.
_ATTEMPTS = 10
# A server that has sent nothing is given up sooner, since this machine may simply be offline.
_FIRST_CONTACT = tenacity.stop_after_attempt(3) | tenacity.stop_after_delay(30)

_NETWORK_ERRORS = (OSError, http.client.HTTPException)


class DownloadError(Exception):
    """A download failed. The message gives only the reason, and the caller adds the file and the next step."""


class _Interrupted(DownloadError):
    """A download failed in a way that another attempt may get past."""


def resume(url: str, partial: Path, official_size: int) -> None:
    """Appends to `partial` what it lacks of the file at `url`. On DownloadError, the bytes received so far are kept.

    `official_size` is the expected size. A mirror's file may differ from it, but not be twice as large.
    """
    _Transfer(url, partial, official_size, furthest=size_of(partial)).run()


def size_of(partial: Path) -> int:
    """Returns the number of bytes downloaded so far."""
    return partial.stat().st_size if partial.is_file() else 0


@dataclasses.dataclass
class _Transfer:
    """Tracks one download across its attempts.

    Only growth beyond `furthest` counts as progress, since a server that ignores Range sends the same bytes again.
    """

    url: str
    partial: Path
    official_size: int
    furthest: int
    failures_in_a_row: int = 0
    has_begun: bool = False

    def run(self) -> None:
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_Interrupted),
            stop=lambda state: self.failures_in_a_row >= _ATTEMPTS if self.has_begun else _FIRST_CONTACT(state),
            wait=lambda _: min(FIRST_WAIT_SECONDS * 2 ** (self.failures_in_a_row - 1), _LONGEST_WAIT_SECONDS),
            before_sleep=self._log_retry,
            reraise=True,
        )
        retrying(self._attempt)

    def _log_retry(self, state: tenacity.RetryCallState) -> None:
        reason = state.outcome.exception() if state.outcome else None
        logger.info("The download stopped at %.1f MB (%s). Trying again.", size_of(self.partial) / 1e6, reason)

    def _attempt(self) -> None:
        self.failures_in_a_row += 1
        have, furthest = size_of(self.partial), self.furthest
        try:
            response = _open(self.url, have, READ_SECONDS if self.has_begun else ANSWER_SECONDS)
        except urllib.error.HTTPError as error:
            error.close()
            if error.code != HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE or not have:
                is_passing = error.code >= 500 or error.code in (408, 429)
                raise (_Interrupted if is_passing else DownloadError)(str(error)) from error
            return  # The server has nothing beyond what we hold. The caller's checksum tells whether that is right.
        except _NETWORK_ERRORS as error:
            raise _Interrupted(_reason(error)) from error
        except ValueError as error:  # The URL is malformed.
            raise DownloadError(_reason(error)) from error
        with response:
            start, total = _extent(response)
            if start > have:
                raise DownloadError(f"the server sent the file from byte {start:,}, not from byte {have:,}")
            end = self._receive(response, start, total)
        # Without an announced length, a dropped connection looks like the end. Asking again tells them apart.
        if end < total or (not total and furthest < end < self.official_size):
            raise _Interrupted(f"the connection closed after {end:,} of {total or self.official_size:,} bytes")

    def _receive(self, response: http.client.HTTPResponse, start: int, total: int) -> int:
        """Writes the response's body from byte `start` of the file on, and returns the position that it reached."""
        interval = 0.2 if sys.stderr.isatty() else 30  # A log file gets a line every half minute.
        bar = tqdm(total=total, initial=start, unit="B", unit_scale=True, leave=False, mininterval=interval, delay=1)
        self.partial.touch()
        with bar, self.partial.open("r+b") as file:
            file.seek(start)
            while chunk := _read(response):
                if file.tell() + len(chunk) > 2 * self.official_size:
                    file.truncate(0)
                    raise DownloadError(f"the file is far larger than the official {self.official_size:,} bytes")
                file.write(chunk)
                file.flush()  # A killed process then keeps all that it received.
                bar.update(len(chunk))
                self.has_begun = True
                if file.tell() > self.furthest:
                    self.furthest, self.failures_in_a_row = file.tell(), 1
            if file.tell() == total:
                file.truncate()  # An earlier attempt may have left the end of a longer file.
            return file.tell()


def _open(url: str, start: int, seconds: float) -> http.client.HTTPResponse:
    """Requests `url` from byte `start` on. It waits in a thread, as a socket's timeout does not cover name lookup."""
    request = urllib.request.Request(url, headers={"Range": f"bytes={start}-"} if start else {})
    response: Future[http.client.HTTPResponse] = Future()

    def connect() -> None:
        try:
            response.set_result(urllib.request.urlopen(request, timeout=READ_SECONDS))
        except Exception as error:
            response.set_exception(error)

    threading.Thread(target=connect, daemon=True).start()
    try:
        return response.result(seconds)
    except TimeoutError:
        raise _Interrupted(f"no answer in {seconds:g} seconds") from None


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
        raise _Interrupted(_reason(error)) from error


def _reason(error: Exception) -> str:
    return str(getattr(error, "reason", error)).strip() or type(error).__name__
