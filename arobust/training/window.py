"""Gathers what the next log record reports: the steps' metrics, and how long the device waited for input."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Iterator
from typing import Any

import jax

from arobust.training.gradients import Metrics


class NotFiniteError(Exception):
    """Raised for the first `step` whose loss or gradient was not finite."""

    def __init__(self, step: int, reason: str) -> None:
        super().__init__(reason)
        self.step = step


@dataclasses.dataclass
class Window:
    """Sums the metrics since the last log record. It is checkpointed, so that a resumed run logs the same means.

    A step's metrics stay on the device until a record or a checkpoint needs them.
    """

    steps: int = 0
    sums: dict[str, float] = dataclasses.field(default_factory=dict)
    _unread: dict[int, Metrics] = dataclasses.field(default_factory=dict, init=False)

    def add(self, step: int, metrics: Metrics) -> None:
        self._unread[step] = metrics

    def take_means(self) -> dict[str, float]:
        """Returns the means, and starts a new window."""
        self._read()
        # An objective's term may be undefined for a batch, and JSON has no NaN.
        means = {name: total / self.steps for name, total in self.sums.items() if math.isfinite(total)}
        self.steps, self.sums = 0, {}
        return means

    def for_checkpoint(self) -> dict[str, Any]:
        """Returns the constructor's arguments that restore this window."""
        self._read()
        return {"steps": self.steps, "sums": self.sums}

    def _read(self) -> None:
        unread, self._unread = jax.device_get(self._unread), {}
        for step, metrics in unread.items():
            for name in ("loss", "gradient_norm"):
                if not math.isfinite(metrics[name]):
                    raise NotFiniteError(step, f"the {name.replace('_', ' ')} is {metrics[name]}")
            self.steps += 1
            self.sums = {name: self.sums.get(name, 0.0) + float(value) for name, value in metrics.items()}


class InputWait:
    """Sums the time since the last `take_share` in which the device was idle because no batch was ready."""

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
