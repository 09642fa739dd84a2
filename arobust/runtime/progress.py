"""Progress bars on a terminal, and an occasional line in their place in a log file."""

import bisect
import logging
import sys
import time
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


class _Bar(tqdm):
    """Takes the time left from the pace in the latter half of the work's time so far.

    The first updates include compiling, which takes no part in the rest, and which tqdm's averages are slow to forget.
    """

    def __init__(self, **options: Any) -> None:
        self._history: list[tuple[float, float]] = []  # of times and counts, at most ten a second
        super().__init__(**options)

    def update(self, n: float | None = 1) -> Any:
        if not self._history or time.monotonic() - self._history[-1][0] >= 0.1:
            self._history.append((time.monotonic(), self.n + (n or 0)))
        return super().update(n)

    @property
    def format_dict(self) -> dict[str, Any]:
        return {**super().format_dict, "rate": recent_rate(self._history)}


def recent_rate(history: list[tuple[float, float]]) -> float:
    """Returns the count for each second over the latter half of these (time, count) pairs, or 0 if it is too early."""
    if len(history) < 3:
        return 0
    (end, last), middle = history[-1], (history[0][0] + history[-1][0]) / 2
    start, first = history[min(bisect.bisect(history, (middle, 0)), len(history) - 2)]
    return max(last - first, 0) / (end - start)


def progress_bar(name: str, total: int, unit: str, start: int = 0, *, show: bool = True) -> tqdm:
    """Returns a tqdm bar that counts from `start` to `total`. Only the leading host shows it."""
    interval = 0.2 if sys.stderr.isatty() else _LINE_EVERY_SECONDS
    # The delay hides short work: an evaluation has dozens of stages that end at once.
    style: dict[str, Any] = {"delay": 1, "dynamic_ncols": True}
    if logs.is_piped():
        style = {"delay": _LINE_EVERY_SECONDS, "file": _LogLines(), "bar_format": _LINE, "leave": False}
    return _Bar(
        desc=name,
        total=total,
        initial=start,
        unit=unit,
        mininterval=interval,
        maxinterval=2 * interval,
        disable=not (show and hosts.is_leader() and logs.verbosity() >= 0),
        **style,
    )
