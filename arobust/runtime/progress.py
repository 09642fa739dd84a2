"""Progress bars, on standard error."""

import sys

from tqdm.auto import tqdm

from arobust.runtime import hosts


def progress_bar(name: str, total: int, unit: str, start: int = 0, *, show: bool = True) -> tqdm:
    # A log file gets a line every half minute, not ten a second.
    interval = 0.2 if sys.stderr.isatty() else 30
    return tqdm(
        desc=name,
        total=total,
        initial=start,
        unit=unit,
        mininterval=interval,
        maxinterval=2 * interval,
        delay=1,  # an evaluation has dozens of stages that end at once
        smoothing=0.05,
        dynamic_ncols=True,
        disable=not (show and hosts.is_leader()),
    )
