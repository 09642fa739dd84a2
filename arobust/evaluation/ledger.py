"""The record of one column: which trials have run, which examples fell, and to what."""

import numpy as np

from arobust.evaluation.slots import Status
from arobust.evaluation.store import ImageStore

SKIP = -1  # in a table of targets: no trial
FAULTS = ("zero_gradient", "nonfinite_gradient", "nonfinite_logits")


class Ledger:
    def __init__(self, clean_correct: np.ndarray, store: ImageStore) -> None:
        self.standing = clean_correct.copy()
        self.faults = {name: np.zeros_like(clean_correct) for name in FAULTS}
        # By stage: the best loss of each (variant, example), NaN until that trial ends, and the examples it broke.
        self.best_loss: dict[str, np.ndarray] = {}
        self.broken: dict[str, np.ndarray] = {}
        self.store = store

    def open_trials(self, stage: str, targets: np.ndarray) -> np.ndarray:
        best_loss = self.best_loss.setdefault(stage, np.full(targets.shape, np.nan, np.float32))
        self.broken.setdefault(stage, np.zeros_like(self.standing))
        return np.isnan(best_loss) & (targets != SKIP) & self.standing

    def record(self, stage: str, variant: int, example: int, outcome: Status, image: np.ndarray | None) -> None:
        self.best_loss[stage][variant, example] = outcome.best_loss
        for name, seen in self.faults.items():
            seen[example] |= getattr(outcome, name)
        if image is not None and self.standing[example]:
            self.store.add(example, image)
            self.standing[example], self.broken[stage][example] = False, True
