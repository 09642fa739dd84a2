"""Run directories at `gs://` paths. A run works in a local copy, which is fetched at the start and sent as it changes.

A bucket has no renames, appends or locks. What it does have is whole files, so they are sent in an order in which a
kill at any point leaves a run that resumes.
"""

import contextlib
import logging
import os
import shutil
import tempfile
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from etils import epath

from arobust.errors import UserError
from arobust.runtime import failures

logger = logging.getLogger(__name__)

_LEASE = ".lease"
_RENEWAL_SECONDS = 20.0  # a lease that has missed three is free
_SEAL = ("progress", "metadata")  # the file of a checkpoint that is sent last and deleted first


def is_bucket(place: str | os.PathLike[str]) -> bool:
    return os.fspath(place).startswith("gs://")


def refuse_bucket(place: str | os.PathLike[str] | None, what: str) -> None:
    if place is not None and is_bucket(place):
        raise UserError(f"{what} must be a local path, not {place}. `gcloud storage rsync -r` copies either way.")


class LocalCopy:
    def __init__(self, url: str) -> None:
        self._url, self._token = url, os.urandom(16).hex()
        self._lease_in_use = threading.RLock()  # so that `send` never reads it while it is being replaced
        scratch = tempfile.mkdtemp(prefix="arobust-")
        self._clean_up = weakref.finalize(self, shutil.rmtree, scratch, ignore_errors=True)
        self.path = Path(scratch, PurePosixPath(url).name)
        self._sent: dict[PurePosixPath, tuple[int, ...]] = {}  # the bucket's files, and their local stamps then
        self.sent_at = time.monotonic()

    def fetch(self, names: Sequence[str]) -> None:
        """Those of the top-level `names` that the bucket has."""
        with self._explained("read"):
            root = epath.Path(self._url)
            found = [file for name in names if (root / name).exists() for file in _walk(root, PurePosixPath(name))]
            for file in found:
                is_checkpoint = file.parts[0] == "checkpoints" and file.parts[1].isdecimal()
                if is_checkpoint and PurePosixPath(*file.parts[:2], *_SEAL) not in found:
                    self._sent[file] = ()  # half sent, and so to be deleted
                    continue
                (self.path / file).parent.mkdir(parents=True, exist_ok=True)
                _copy(root / file, self.path / file)
                self._sent[file] = _stamp(self.path / file)

    @contextlib.contextmanager
    def leased(self) -> Iterator[None]:
        """Keeps other writers out, by a file that changes for as long as this process lives."""
        lease, done = epath.Path(self._url) / _LEASE, threading.Event()

        def renew() -> None:
            while not done.wait(_RENEWAL_SECONDS):
                with self._lease_in_use, contextlib.suppress(Exception):  # a lasting fault is reported by `send`
                    if self._holds_lease():
                        lease.write_text(f"{self._token} {time.time()}")

        with self._explained("write to"):
            if held := self._read_lease():
                logger.info("Waiting up to a minute to see whether the last process in %s is alive.", self._url)
                for _ in range(12):
                    time.sleep(_RENEWAL_SECONDS / 4)
                    if self._read_lease() != held:
                        raise UserError(f"Another process is using {self._url}. Wait for it, or stop it.")
            lease.write_text(self._token)
        (renewing := threading.Thread(target=renew, daemon=True)).start()
        try:
            yield
        finally:
            done.set()
            renewing.join()
            with contextlib.suppress(Exception):  # then it runs out
                if self._holds_lease():
                    lease.unlink()

    def _read_lease(self) -> str:
        try:
            with self._lease_in_use:
                return (epath.Path(self._url) / _LEASE).read_text()
        except FileNotFoundError:
            return ""

    def _holds_lease(self) -> bool:
        return self._read_lease().startswith(self._token)

    def send(self) -> None:
        root, stamps = epath.Path(self._url), self._stamps()
        try:
            with self._explained("write to"):
                if not self._holds_lease():
                    raise UserError(f"Another process has taken over {self._url}, so this one stops.")
                for file in sorted(stamps, key=_sending_order):
                    if self._sent.get(file) != stamps[file]:
                        _copy(self.path / file, root / file)
                        self._sent[file] = stamps[file]
                for file in sorted(self._sent.keys() - stamps.keys(), key=_sending_order, reverse=True):
                    (root / file).unlink(missing_ok=True)
                    del self._sent[file]
        except UserError as error:
            self._clean_up.detach()
            raise UserError(f"{error}\nThe run as it stands here is kept in {self.path}.") from error
        self.sent_at = time.monotonic()

    def _stamps(self) -> dict[PurePosixPath, tuple[int, ...]]:
        files = (PurePosixPath(path.relative_to(self.path)) for path in self.path.rglob("[!.]*") if path.is_file())
        return {file: _stamp(self.path / file) for file in files}

    @contextlib.contextmanager
    def _explained(self, verb: str) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except ImportError as error:
            raise UserError(f"{self._url} needs gcsfs. Install it with: pip install gcsfs") from error
        except Exception as error:  # the client lets those of its HTTP and credential libraries through
            raise UserError(
                f"Cannot {verb} {self._url}: {failures.first_line(error)}\n"
                "Check the bucket's name, your credentials, and the space for temporary files."
            ) from error


def _sending_order(file: PurePosixPath) -> tuple[bool, int]:
    """A file that vouches for others follows them: seals, ledgers, the config, and results, the outermost last."""
    is_ledger = file.parent.name == "progress" and file.suffix == ".npz"
    vouches = is_ledger or file.parts[-2:] == _SEAL or file.name in ("config.json", "results.json")
    return vouches, -len(file.parts)


def _walk(root: epath.Path, place: PurePosixPath) -> Iterator[PurePosixPath]:
    if not (root / place).is_dir():
        yield place
        return
    for inner in (root / place).iterdir():
        if inner.name != ".." and inner != root / place:  # an object may be named anything, even as its folder
            yield from _walk(root, place / inner.name)


def _stamp(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _copy(source: Path | epath.Path, target: Path | epath.Path) -> None:
    with source.open("rb") as reading, target.open("wb") as writing:
        shutil.copyfileobj(reading, writing, 2**24)
