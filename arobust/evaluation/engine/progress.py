"""Progress records one column's progress: which trials have ended, and which examples they broke.

A trial's outcome depends only on the seed, the stage, the variant and the example. So an evaluation that is killed
resumes from its progress alone, by running again the trials that had not ended.
"""

import copy
import dataclasses
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from arobust.evaluation.engine.image_store import ImageStore
from arobust.evaluation.engine.slots import Status
from arobust.runtime import files, hosts

SKIP = -1  # in a table of targets, stands where no trial is to run
# The fields of `Status` that give reason to doubt a verdict.
DIAGNOSTICS = ("zero_gradient", "nonfinite_gradient", "nonfinite_logits", "infeasible_point")
_UNBROKEN = "standing"  # the key of `Progress.unbroken` in saved files


class StageRecord(NamedTuple):
    """Holds what one stage has found. A variant is one of an example's several trials: a target or a restart.

    Attributes:
        targets: By (variant, example), the trial's target class, or `SKIP`.
        best_loss: By (variant, example), the highest loss that the trial reached, or NaN until it has ended.
        best_margin: Likewise, the highest lead of any wrong class over the label.
        broken: By example, whether this stage broke it.
    """

    targets: np.ndarray
    best_loss: np.ndarray
    best_margin: np.ndarray
    broken: np.ndarray


class Storage(NamedTuple):
    """Says where the leading host saves a column's progress.

    Attributes:
        progress: The progress's file.
        images: The file of adversarial images, or None for a temporary one.
        most_bytes: The size past which no more images are kept.
        after_save: Is called after each save, for instance to upload the files.
    """

    progress: Path
    images: Path | None
    most_bytes: float
    after_save: Callable[[], None] = lambda: None

    def read(self) -> dict[str, Any]:
        """Returns the arrays of the saved progress, or an empty dict if none was saved."""
        saved = files.read_arrays(self.progress) if self.progress.exists() else {}
        return saved and saved | {"stages": saved["stages"].tolist()}


@dataclasses.dataclass(eq=False)
class Progress:
    """Holds one column's progress. Make one with `Progress.open`. Every host keeps the same, and the leader saves it.

    Attributes:
        unbroken: By example, whether it is under attack and no trial has broken it yet.
        symptoms: For each name in `DIAGNOSTICS`, by example, whether any of its trials showed that symptom.
        gradient_errors: By example, the two errors that a `GradientCheck` measured, or NaN.
        passes: The numbers of forward and of backward passes so far.
        stages: The record of each stage that has begun, by name, in order.
        store: The adversarial images.
        storage: Where `save` writes, or None if this host saves nothing.
    """

    unbroken: np.ndarray
    symptoms: dict[str, np.ndarray]
    gradient_errors: np.ndarray
    passes: np.ndarray
    stages: dict[str, StageRecord]
    store: ImageStore
    storage: Storage | None

    @classmethod
    def open(cls, examples: np.ndarray, image_shape: tuple[int, ...], storage: Storage | None = None) -> Self:
        """Reads the progress in `storage`, or else begins one for the mask `examples`. Every host must call it."""
        # Copies, since what comes from another host is read-only.
        saved = copy.deepcopy(hosts.from_leader(storage.read)) if storage else {}
        if storage and hosts.is_leader():
            stored = saved["stored"].tolist() if saved else ()
            store = ImageStore.open(image_shape, storage.images, storage.most_bytes, stored)
        else:
            store = ImageStore.open(image_shape, most_bytes=0 if storage else math.inf)
        return cls(
            unbroken=saved.get(_UNBROKEN, examples.copy()),
            symptoms={name: saved.get(name, np.zeros_like(examples)) for name in DIAGNOSTICS},
            gradient_errors=saved.get("gradient_errors", np.full((len(examples), 2), np.nan, np.float32)),
            passes=saved.get("passes", np.zeros(2, np.int64)),
            stages={
                name: StageRecord(*(saved[f"{name}.{field}"] for field in StageRecord._fields))
                for name in saved.get("stages", ())
            },
            store=store,
            storage=storage if hosts.is_leader() else None,
        )

    def begin(self, stage: str, targets: np.ndarray) -> None:
        """Adds a stage with these targets, by (variant, example). Examples that are already broken get no trials."""
        unknown = np.full(targets.shape, np.nan, np.float32)
        targets = np.where(self.unbroken, targets, SKIP).astype(np.int32)
        self.stages[stage] = StageRecord(targets, unknown, unknown.copy(), np.zeros_like(self.unbroken))

    def open_trials(self, stage: str) -> np.ndarray:
        """Returns, by (variant, example), which of the stage's trials have yet to end and can still break something."""
        record = self.stages[stage]
        return np.isnan(record.best_loss) & (record.targets != SKIP) & self.unbroken

    def record(self, stage: str, variant: int, example: int, outcome: Status, image: np.ndarray | None) -> None:
        """Enters a trial that has ended. `image` is the adversarial image that it found, if any."""
        record = self.stages[stage]
        record.best_loss[variant, example] = outcome.best_loss
        record.best_margin[variant, example] = outcome.best_margin
        for name, seen in self.diagnostics.items():
            seen[example] |= getattr(outcome, name)
        self.gradient_errors[example] = np.fmax(self.gradient_errors[example], outcome.gradient_errors)
        if image is not None and self.unbroken[example]:
            self.store.add(example, image)
            self.unbroken[example], record.broken[example] = False, True

    def save(self) -> None:
        """Saves the images and then the progress, so that a saved progress never lists an image that is missing."""
        self.store.commit()
        if self.storage:
            arrays = {
                f"{name}.{field}": value for name, r in self.stages.items() for field, value in r._asdict().items()
            }
            arrays |= {"stages": np.array(list(self.stages), str), "stored": np.array(self.store.examples, np.int64)}
            arrays |= self.diagnostics | {_UNBROKEN: self.unbroken, "passes": self.passes}
            arrays["gradient_errors"] = self.gradient_errors
            self.storage.progress.parent.mkdir(parents=True, exist_ok=True)
            files.write_arrays(self.storage.progress, arrays)
            self.storage.after_save()
