"""Lets all hosts stop or save at the same iteration of a loop, without communicating in every iteration."""

import contextlib
import time
from collections.abc import Iterator

from arobust.runtime import hosts, stopping


class StoppedTogether(stopping.Stopped):
    """Raised on every host at the same place, once any of them has received a signal."""


class Rendezvous:
    """Combines the hosts' stop signals and a flag, about every `seconds`. Every host must call it in every iteration.

    An exchange makes the host wait for the device, so the hosts agree at each one on how many calls they then skip.
    A single host exchanges nothing, and gets its own values back from every call.
    """

    def __init__(self, seconds: float = 1.0) -> None:
        self._seconds, self._exchanged_at, self._calls, self._interval = seconds, time.monotonic(), 0, 1

    def all_reduce(self, flag: bool = False, *, now: bool = False) -> tuple[int, bool]:
        """Returns the signal that any host has received, or 0, and whether any has set `flag`.

        Between exchanges it returns (0, False). `now`, which all hosts must agree on, forces an exchange.
        """
        self._calls += 1
        if self._calls < self._interval and not now:
            return 0, False
        if hosts.count() == 1:
            return stopping.received(), flag
        seconds_per_call = (time.monotonic() - self._exchanged_at) / self._calls
        interval = int(min(self._seconds / max(seconds_per_call, 1e-6), 2 * self._interval))
        signal, any_flag, negated_interval = hosts.highest(stopping.received(), flag, -interval)
        self._exchanged_at, self._calls, self._interval = time.monotonic(), 0, -negated_interval or 1
        return signal, bool(any_flag)


@contextlib.contextmanager
def leaving_together() -> Iterator[None]:
    """Makes hosts that have stopped together wait until the leader, too, has left the block.

    The leader may still be saving. JAX aborts it if the coordinator exits, and a scheduler may if any task exits.
    """
    try:
        yield
    except StoppedTogether:
        hosts.highest(0)
        raise
