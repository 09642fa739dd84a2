"""Keeps out of a report, which is made to be shared, what belongs to the user's machine or private data."""

import re
from typing import Any

from arobust.data import DATASETS
from arobust.runs.results import Results

# The folders at the start of an absolute path. Their names may hold spaces, but do not begin or end with one.
_FOLDER = r"[^\s/\\:;,'\"]+(?: [^\s/\\:;,'\"]+){0,3}"
_FOLDERS = re.compile(rf"(?<![^\s=(\[,'\"])(?:~?/|[A-Za-z]:\\)(?:{_FOLDER}[/\\])*(?=[^\s/])")


def without_paths(text: Any) -> Any:
    """Cuts each absolute path in a text down to its last name. Anything but text stays as it is.

    >>> without_paths("8/255 / 2 on /home/a b/scans/test.npz, dir='/srv/x'")
    "8/255 / 2 on …/test.npz, dir='…/x'"
    """
    return _FOLDERS.sub("…/", text) if type(text) is str and not text.startswith("data:") else text


def is_public(results: Results) -> bool:
    """Returns whether the test images are those of a published data set, and not the user's own."""
    return results.data_dir is not None and results.dataset in DATASETS and results.dataset != "custom"
