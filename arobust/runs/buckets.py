"""Keeps a run at a `gs://` path. The run works in a local copy, which is fetched at the start and sent as it changes.

A bucket has no appends or locks, and replaces only whole files. So files are uploaded in an order in which a kill at
any point leaves a run that resumes, and a lease file stands in for the lock.
"""

import contextlib
import functools
import logging
import os
import shutil
import tempfile
import threading
import time
import uuid
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Self

import fsspec

from arobust.errors import UserError
from arobust.runtime import failures, urls

logger = logging.getLogger(__name__)

_LEASE = ".lease"
_RENEWAL_SECONDS = 20.0  # a lease that has missed three renewals is free
# A checkpoint counts as complete once this file of it is in the bucket, so it is sent last and deleted first.
_COMPLETION_MARKER = ("progress", "metadata")


def is_bucket(place: str | os.PathLike[str]) -> bool:
    return os.fspath(place).startswith("gs://")


def refuse_bucket(place: str | os.PathLike[str] | None, what: str) -> None:
    """Raises if `place` is a `gs://` path, or any other URL. `what` names the flag in the message."""
    if place is not None and is_bucket(place):
        raise UserError(f"{what} must be a local path, not {place}. `gcloud storage rsync -r` copies either way.")
    urls.refuse_url(what, place or "")


class LocalCopy:
    """A temporary folder that mirrors the run at `url`. Make one with `LocalCopy.create`."""

    def __init__(self, url: str, scratch: Path) -> None:
        self.url, self.path = url, scratch / PurePosixPath(url).name
        self.sent_at = time.monotonic()
        self._root = PurePosixPath(url.removeprefix("gs://"))
        self._token = uuid.uuid4().hex.encode()  # identifies this process in the lease file
        self._clean_up = weakref.finalize(self, shutil.rmtree, scratch, ignore_errors=True)
        self._sent: dict[PurePosixPath, tuple[int, ...]] = {}  # each file in the bucket, and its stat key when sent

    @classmethod
    def create(cls, url: str) -> Self:
        return cls(url, Path(tempfile.mkdtemp(prefix="arobust-")))

    @functools.cached_property
    def _bucket(self) -> fsspec.AbstractFileSystem:
        return fsspec.filesystem("gs")

    def _remote(self, file: PurePosixPath | str) -> str:
        return f"gs://{self._root / file}"

    def fetch(self, names: Sequence[str], checkpoints: str) -> None:
        """Downloads those of the top-level `names` that exist, but no half-sent step of the folder `checkpoints`."""
        with self._explained("read"):
            # Some tools mark a folder with an object, and no object's name may direct a write out of the copy.
            listed = (each for name in names for each in self._bucket.find(self._remote(name)))
            paths = (PurePosixPath(each.lstrip("/")) for each in listed if not each.endswith("/"))
            found = [path.relative_to(self._root) for path in paths if ".." not in path.parts]
            for file in found:
                is_checkpoint = file.parts[0] == checkpoints and file.parts[1].isdecimal()
                if is_checkpoint and PurePosixPath(*file.parts[:2], *_COMPLETION_MARKER) not in found:
                    self._sent[file] = ()  # the next `send` deletes it
                    continue
                (self.path / file).parent.mkdir(parents=True, exist_ok=True)
                self._bucket.get_file(self._remote(file), str(self.path / file))
                self._sent[file] = _stat_key(self.path / file)

    @contextlib.contextmanager
    def leased(self) -> Iterator[None]:
        """Keeps other writers out, by holding a lease file that is rewritten for as long as this process lives."""
        lease, done = self._remote(_LEASE), threading.Event()

        def renew() -> None:
            while not done.wait(_RENEWAL_SECONDS):
                with contextlib.suppress(Exception):  # `send` reports a lasting failure
                    if self._holds_lease():
                        self._bucket.pipe_file(lease, b"%s %f" % (self._token, time.time()))

        with self._explained("write to"):
            self._take(lease)
        (renewing := threading.Thread(target=renew, daemon=True)).start()
        try:
            yield
        finally:
            done.set()
            renewing.join()
            with contextlib.suppress(Exception):  # a lease that is left behind expires
                if self._holds_lease():
                    self._bucket.rm_file(lease)

    def _take(self, lease: str) -> None:
        """Creates the file `lease`, or takes it over if it stays unchanged for a minute. Only one process succeeds."""
        with contextlib.suppress(FileExistsError):
            self._bucket.pipe_file(lease, self._token, mode="create")
            return
        logger.info("Waiting up to a minute to see whether the last process in %s is alive.", self.url)
        held = self._read(lease)
        in_use = UserError(f"Another process is using {self.url}, or just has. Try again once it has ended.")
        for _ in range(12):
            time.sleep(_RENEWAL_SECONDS / 4)
            if held is None or self._read(lease) != held:
                raise in_use
        # Others may have seen it expire too. The right to replace it is itself a lease, which expires in the same way.
        self._take(takeover := f"{lease}.takeover")
        try:
            if self._read(lease) != held:
                raise in_use
            self._bucket.pipe_file(lease, self._token)
        finally:
            self._bucket.rm_file(takeover)

    def _read(self, lease: str) -> bytes | None:
        try:
            return self._bucket.cat_file(lease)
        except FileNotFoundError:
            return None

    def _holds_lease(self) -> bool:
        return (self._read(self._remote(_LEASE)) or b"").startswith(self._token)

    def send(self) -> None:
        """Uploads the files that have changed, and deletes from the bucket those that are gone."""
        stat_keys = self._stat_keys()
        try:
            with self._explained("write to"):
                if not self._holds_lease():
                    raise UserError(f"Another process has taken over {self.url}, so this one stops.")
                gone = sorted(self._sent.keys() - stat_keys.keys(), key=_sending_order, reverse=True)
                # Outdated results go first, or a kill could leave them beside the files of a new evaluation.
                self._delete([file for file in gone if file.name == "results.json"])
                for file in sorted(stat_keys, key=_sending_order):
                    if self._sent.get(file) != stat_keys[file]:
                        self._bucket.put_file(str(self.path / file), self._remote(file))  # appears whole or not at all
                        self._sent[file] = stat_keys[file]
                self._delete([file for file in gone if file in self._sent])
        except UserError as error:
            self._clean_up.detach()
            raise UserError(f"{error}\nThe local copy of the run is kept in {self.path}.") from error
        self.sent_at = time.monotonic()

    def _delete(self, files: list[PurePosixPath]) -> None:
        for file in files:
            with contextlib.suppress(FileNotFoundError):
                self._bucket.rm_file(self._remote(file))
            del self._sent[file]

    def _stat_keys(self) -> dict[PurePosixPath, tuple[int, ...]]:
        files = (PurePosixPath(path.relative_to(self.path)) for path in self.path.rglob("[!.]*") if path.is_file())
        return {file: _stat_key(self.path / file) for file in files}

    @contextlib.contextmanager
    def _explained(self, verb: str) -> Iterator[None]:
        """Turns any failure to reach the bucket into a UserError that says "Cannot <verb> <url>"."""
        try:
            yield
        except UserError:
            raise
        except ImportError as error:
            raise UserError(f"{self.url} needs gcsfs. Install it with: pip install gcsfs") from error
        except Exception as error:  # gcsfs passes on the errors of its HTTP and credential libraries
            raise UserError(
                f"Cannot {verb} {self.url}: {failures.quote(error)}\n"
                "Check the bucket's name, your credentials, and the space for temporary files."
            ) from error


def _sending_order(file: PurePosixPath) -> tuple[bool, int]:
    """Returns a sort key that uploads data first, and last the files whose presence says that the data is complete.

    Those are checkpoints' markers, evaluations' progress, the config and results, from the innermost folder outwards.
    """
    is_progress = file.parent.name == "progress" and file.suffix == ".npz"
    marks_completion = (
        is_progress or file.parts[-2:] == _COMPLETION_MARKER or file.name in ("config.json", "results.json")
    )
    return marks_completion, -len(file.parts)


def _stat_key(path: Path) -> tuple[int, ...]:
    """Returns numbers that change whenever the file is rewritten."""
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns
