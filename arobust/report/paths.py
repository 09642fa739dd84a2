"""Keeps the paths of the user's machine out of a report, which is made to be shared."""

import re
from typing import Any

# A folder of an absolute path. Its name may hold spaces and punctuation, but does not end as a clause does.
_WORD = r'[^\s/\\"]*[^\s/\\"%s]'
_FOLDER = rf"(?:{_WORD % ':;,.'} ){{0,7}}{_WORD % ''}"
_FOLDERS = re.compile(rf"(?<![^\s=(\[,'\"])(?:~?/|[A-Za-z]:\\)(?:{_FOLDER}[/\\])*(?=[^\s/])")


def without_paths(text: Any) -> Any:
    """Cuts each absolute path in a text down to its last name. Anything but text stays as it is.

    >>> without_paths("8/255 / 2 on /home/o'brien/my scans,10:30/test.npz, dir='/srv/x', eps=4/255")
    "8/255 / 2 on …/test.npz, dir='…/x', eps=4/255"
    """
    return _FOLDERS.sub("…/", text) if type(text) is str and not text.startswith("data:") else text
