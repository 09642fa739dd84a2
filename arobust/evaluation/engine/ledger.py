"""The record of one column: which trials have run, which examples fell, and to what.

A trial is a function of the seed, the stage, the variant and the example. So an evaluation that is killed needs only
this record, and runs again the trials that were open.
"""

import copy
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from arobust.evaluation.engine.image_store import ImageStore
from arobust.evaluation.engine.slots import Status
from arobust.runtime import files, hosts

SKIP = -1  # in a table of targets: no trial
FAULTS = ("zero_gradient", "nonfinite_gradient", "nonfinite_logits")


class StageRecord(NamedTuple):
    """The first three are by (variant, example). The bests are NaN until that trial has ended."""

    targets: np.ndarray
    best_loss: np.ndarray
    best_margin: np.ndarray
    broken: np.ndarray  # the examples that fell to this stage


class Storage(NamedTuple):
    """Where a column's ledger and adversarial images are kept, by the leading host."""

    ledger: Path
    images: Path | None
    most_bytes: float
    after_save: Callable[[], None] = lambda: None

    def read(self) -> dict[str, Any]:
        saved = files.read_arrays(self.ledger) if self.ledger.exists() else {}
        return saved and saved | {"stages": saved["stages"].tolist()}


class Ledger:
    def __init__(self, unbroken: np.ndarray, image_shape: tuple[int, ...], storage: Storage | None = None) -> None:
        # Copies, since what comes from another host is read-only.
        saved = copy.deepcopy(hosts.from_leader(storage.read)) if storage else {}
        self._storage = storage if hosts.is_leader() else None
        self.unbroken = saved.get("standing", unbroken.copy())
        self.faults = {name: saved.get(name, np.zeros_like(unbroken)) for name in FAULTS}
        self.passes = saved.get("passes", np.zeros(2, np.int64))  # forward, backward
        self.stages = {
            name: StageRecord(*(saved[f"{name}.{field}"] for field in StageRecord._fields))
            for name in saved.get("stages", ())
        }
        if self._storage:
            stored = saved["stored"].tolist() if saved else ()
            self.store = ImageStore(image_shape, self._storage.images, self._storage.most_bytes, stored)
        else:
            self.store = ImageStore(image_shape, most_bytes=0 if storage else math.inf)

    def begin(self, stage: str, targets: np.ndarray) -> None:
        unknown = np.full(targets.shape, np.nan, np.float32)
        targets = np.where(self.unbroken, targets, SKIP).astype(np.int32)
        self.stages[stage] = StageRecord(targets, unknown, unknown.copy(), np.zeros_like(self.unbroken))

    def open_trials(self, stage: str) -> np.ndarray:
        record = self.stages[stage]
        return np.isnan(record.best_loss) & (record.targets != SKIP) & self.unbroken

    def record(self, stage: str, variant: int, example: int, outcome: Status, image: np.ndarray | None) -> None:
        record = self.stages[stage]
        record.best_loss[variant, example] = outcome.best_loss
        record.best_margin[variant, example] = outcome.best_margin
        for name, seen in self.faults.items():
            seen[example] |= getattr(outcome, name)
        if image is not None and self.unbroken[example]:
            self.store.add(example, image)
            self.unbroken[example], record.broken[example] = False, True

    def save(self) -> None:
        """The images first, so that a saved ledger never lists one that is missing."""
        self.store.commit()
        if self._storage:
            arrays = {
                f"{name}.{field}": value for name, r in self.stages.items() for field, value in r._asdict().items()
            }
            arrays |= {"stages": np.array(list(self.stages), str), "stored": np.array(self.store.examples, np.int64)}
            arrays |= self.faults | {"standing": self.unbroken, "passes": self.passes}
            self._storage.ledger.parent.mkdir(parents=True, exist_ok=True)
            files.write_arrays(self._storage.ledger, arrays)
            self._storage.after_save()
