"""The record of one column: which trials have run, which examples fell, and to what.

A trial is a function of the seed, the stage, the variant and the example. So an evaluation that is killed needs only
this record, and runs again the trials that were open.
"""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from arobust import files
from arobust.evaluation.slots import Status
from arobust.evaluation.store import ImageStore

SKIP = -1  # in a table of targets: no trial
FAULTS = ("zero_gradient", "nonfinite_gradient", "nonfinite_logits")


class StageRecord(NamedTuple):
    """The first three are by (variant, example). The bests are NaN until that trial has ended."""

    targets: np.ndarray
    best_loss: np.ndarray
    best_margin: np.ndarray
    broken: np.ndarray  # the examples that fell to this stage


class Storage(NamedTuple):
    """Where a column's ledger and adversarial images are kept."""

    ledger: Path
    images: Path | None
    most_bytes: float


class Ledger:
    def __init__(self, standing: np.ndarray, image_shape: tuple[int, ...], storage: Storage | None = None) -> None:
        self._path = storage and storage.ledger
        saved = files.read_arrays(self._path) if self._path and self._path.exists() else {}
        self.standing = saved.get("standing", standing.copy())
        self.faults = {name: saved.get(name, np.zeros_like(standing)) for name in FAULTS}
        self.passes = saved.get("passes", np.zeros(2, np.int64))  # forward, backward
        self.stages = {
            str(name): StageRecord(*(saved[f"{name}.{field}"] for field in StageRecord._fields))
            for name in saved.get("stages", ())
        }
        path, most_bytes = (storage.images, storage.most_bytes) if storage else (None, math.inf)
        self.store = ImageStore(image_shape, path, most_bytes, saved["stored"].tolist() if saved else ())

    def begin(self, stage: str, targets: np.ndarray) -> None:
        unknown = np.full(targets.shape, np.nan, np.float32)
        targets = np.where(self.standing, targets, SKIP).astype(np.int32)
        self.stages[stage] = StageRecord(targets, unknown, unknown.copy(), np.zeros_like(self.standing))

    def open_trials(self, stage: str) -> np.ndarray:
        record = self.stages[stage]
        return np.isnan(record.best_loss) & (record.targets != SKIP) & self.standing

    def record(self, stage: str, variant: int, example: int, outcome: Status, image: np.ndarray | None) -> None:
        record = self.stages[stage]
        record.best_loss[variant, example] = outcome.best_loss
        record.best_margin[variant, example] = outcome.best_margin
        for name, seen in self.faults.items():
            seen[example] |= getattr(outcome, name)
        if image is not None and self.standing[example]:
            self.store.add(example, image)
            self.standing[example], record.broken[example] = False, True

    def save(self) -> None:
        """The images first, so that a saved ledger never lists one that is missing."""
        self.store.commit()
        if self._path:
            arrays = {
                f"{name}.{field}": value for name, r in self.stages.items() for field, value in r._asdict().items()
            }
            arrays |= {"stages": np.array(list(self.stages), str), "stored": np.array(self.store.examples, np.int64)}
            self._path.parent.mkdir(parents=True, exist_ok=True)
            files.write_arrays(self._path, arrays | self.faults | {"standing": self.standing, "passes": self.passes})
