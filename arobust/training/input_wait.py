"""Measures for what share of training the device has nothing to do, because the next batch is not ready."""

import contextlib
import time
from collections.abc import Iterator

import jax


class InputWait:
    """Sums the waits for input since `take_share` was last called."""

    def __init__(self) -> None:
        self._since, self._waited = time.monotonic(), 0.0

    @contextlib.contextmanager
    def measured(self, running: jax.Array | None) -> Iterator[None]:
        """Times a block that gets a batch. `running` is a result of the step that the device was last given.

        The time counts, in full, only if that step has ended before the batch comes. So the share is an upper bound.
        """
        start = time.monotonic()
        yield
        if running is None or running.is_ready():  # type: ignore[attr-defined]
            self._waited += time.monotonic() - start

    def take_share(self) -> float:
        share = self._waited / max(time.monotonic() - self._since, 1e-9)
        self._since, self._waited = time.monotonic(), 0.0
        return share
