"""Run directories at `gs://` paths. A run works in a local copy, which is fetched at the start and sent as it changes.

A bucket has no renames, appends or locks. What it does have is whole files, so they are sent in an order in which a
kill at any point leaves a run that resumes.
"""

import contextlib
import os
import shutil
import tempfile
import time
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from etils import epath

from arobust import faults
from arobust.errors import UserError

_OWNER = ".owner"
_SEAL = ("progress", "metadata")  # the file of a checkpoint that is sent last and deleted first


def is_bucket(place: str | os.PathLike[str]) -> bool:
    return os.fspath(place).startswith("gs://")


def refuse_bucket(place: str | os.PathLike[str] | None, what: str) -> None:
    if place is not None and is_bucket(place):
        raise UserError(f"{what} must be a local path, not {place}. `gcloud storage rsync -r` copies either way.")


class LocalCopy:
    def __init__(self, url: str) -> None:
        self._url, self._token = url, os.urandom(16).hex()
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

    def take_over(self) -> None:
        """The newest process wins, since one that was preempted could not release a lock."""
        with self._explained("write to"):
            (epath.Path(self._url) / _OWNER).write_text(self._token)

    def send(self) -> None:
        root, stamps = epath.Path(self._url), self._stamps()
        try:
            with self._explained("write to"):
                if (root / _OWNER).read_text() != self._token:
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
                f"Cannot {verb} {self._url}: {faults.first_line(error)}\n"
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
