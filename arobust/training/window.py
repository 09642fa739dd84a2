"""Gathers the metrics of the steps since the last log record, without making the host wait for them."""

import dataclasses
import math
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
        means = {name: total / self.steps for name, total in self.sums.items()}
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
