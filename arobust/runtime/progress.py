"""Progress bars on a terminal, and an occasional line in their place in a log file."""

import logging
import sys
from typing import Any

from tqdm.auto import tqdm

from arobust.runtime import hosts, logs

logger = logging.getLogger(__name__)

_LINE_EVERY_SECONDS = 30
_LINE = "{desc}: {n_fmt} of {total_fmt} {unit}s, {elapsed} so far and about {remaining} left{postfix}"


class _LogLines:
    """A file for tqdm to write to, which logs each update as a line of its own."""

    def write(self, text: str) -> None:
        if text.strip():
            logger.info("%s", text.strip())

    def flush(self) -> None:
        """Does nothing, since each line is logged at once."""


def progress_bar(name: str, total: int, unit: str, start: int = 0, *, show: bool = True) -> tqdm:
    """Returns a tqdm bar that counts from `start` to `total`. Only the leading host shows it."""
    interval = 0.2 if sys.stderr.isatty() else _LINE_EVERY_SECONDS
    # The delay hides short work: an evaluation has dozens of stages that end at once.
    style: dict[str, Any] = {"delay": 1, "dynamic_ncols": True}
    if logs.is_piped():
        style = {"delay": _LINE_EVERY_SECONDS, "file": _LogLines(), "bar_format": _LINE, "leave": False}
    return tqdm(
        desc=name,
        total=total,
        initial=start,
        unit=unit,
        mininterval=interval,
        maxinterval=2 * interval,
        smoothing=0.05,
        disable=not (show and hosts.is_leader() and logs.verbosity() >= 0),
        **style,
    )
