"""Gives libraries a harmless name for a folder whose real path they would misread.

Orbax takes brackets in a path for a pattern, and TensorStore takes a backslash for a separator and accepts only UTF-8.
"""

import contextlib
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

_PLAIN_NAME = re.compile(r"[A-Za-z0-9_.,+= @~-]+")


def _is_plain(folder: Path) -> bool:
    return all(_PLAIN_NAME.fullmatch(name) and not name.endswith(".__lock") for name in folder.resolve().parts[1:])


@contextlib.contextmanager
def plain_path(folder: Path) -> Iterator[Path]:
    """Yields an absolute path to `folder`: its own if that is plain, and otherwise a temporary link to it."""
    if _is_plain(folder):
        yield folder.resolve()
        return
    with tempfile.TemporaryDirectory(prefix="arobust-") as scratch:
        link = Path(scratch, "folder")
        try:
            link.symlink_to(folder.resolve(), target_is_directory=True)
        except OSError:  # Windows lets few users make links. Most unusual names work without one.
            link = folder.resolve()
        yield link
