"""Lets one process do a slow job, such as a download, while others that need its result wait."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

import filelock

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def for_making(path: Path) -> Iterator[None]:
    """Holds a lock beside `path`. Inside it, check again whether another process has made `path` meanwhile.

    Where the folder is read-only or its file system has no locks, the job goes ahead without one.
    """
    lock = filelock.FileLock(path.with_name(f".{path.name}.lock"))
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError, NotImplementedError):
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                held.enter_context(lock.acquire(blocking=False))
            except filelock.Timeout:
                logger.info("Waiting for another process, which is making %s.", path)
                held.enter_context(lock)
        yield
