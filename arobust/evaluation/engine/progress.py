"""Records one column's progress: which trials have ended, and which examples they broke.

A trial's outcome depends only on the seed, the stage, the variant and the example. So an evaluation that is killed
resumes from this record alone, by running again the trials that had not ended.
"""

import copy
import dataclasses
import itertools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from arobust.evaluation.engine.image_store import ImageStore
from arobust.evaluation.engine.slots import Goal, Status
from arobust.runs import migrations
from arobust.runtime import files, hosts

SKIP = -1  # in a table of targets, stands where no trial is to run
# The fields of `Status` that give reason to doubt a verdict.
DIAGNOSTICS = ("zero_gradient", "nonfinite_gradient", "nonfinite_logits", "infeasible_point")


class Outcome(NamedTuple):
    """Describes a trial that has ended. `witness` is the point that meets the stage's goal, if it found one."""

    variant: int
    example: int
    status: Status
    witness: Any = None
    distance: float | None = None  # of the witness, in a search for the nearest point


class StageRecord(NamedTuple):
    """Holds what one stage has found. A variant is one of an example's several trials: a target or a restart."""

    targets: np.ndarray  # by (variant, example), the trial's target class, or `SKIP`
    best_loss: np.ndarray  # by (variant, example), the highest loss that the trial reached, or NaN until it has ended
    best_margin: np.ndarray  # likewise, the highest margin of any wrong class over the label
    broken: np.ndarray  # by example, whether this stage broke it
    distance: np.ndarray  # by (variant, example), that of the trial's witness, or infinity if none was measured


class Storage(NamedTuple):
    """Says where the leading host saves a column's progress."""

    arrays: Path  # the file of the progress
    images: Path | None  # the file of adversarial images, or None for a temporary one
    most_bytes: float  # the size past which no more images are kept
    after_save: Callable[[], None] = lambda: None  # is called after each save, for instance to upload the files

    def read(self) -> dict[str, Any]:
        """Returns the arrays of the saved progress, or an empty dict if none was saved."""
        saved = migrations.upgrade_progress(files.read_arrays(self.arrays)) if self.arrays.exists() else {}
        return saved and saved | {"stages": saved["stages"].tolist()}


@dataclasses.dataclass(eq=False)
class Progress:
    """Holds one column's progress. Make one with `Progress.open`. Every host keeps it, and the leader saves it."""

    unbroken: np.ndarray  # by example, whether it is under attack and no trial has broken it yet
    # For each name in `DIAGNOSTICS`, by example, whether any of its trials showed it.
    diagnostics: dict[str, np.ndarray]
    gradient_errors: np.ndarray  # by example, the two errors that a `GradientCheck` measured, or NaN
    hidden_share: np.ndarray  # by example, the share of the gradient that it found hidden in a dead zone
    passes: np.ndarray  # the numbers of forward and of backward passes so far
    stages: dict[str, StageRecord]  # the record of each stage that has begun, by name, in order
    store: ImageStore  # the adversarial images
    storage: Storage | None  # where `save` writes, or None if this host saves nothing

    @classmethod
    def open(cls, examples: np.ndarray, image_shape: tuple[int, ...], storage: Storage | None = None) -> Self:
        """Reads the progress in `storage`, or else begins one for the mask `examples`. Every host must call it."""
        # Copies, since what comes from another host is read-only.
        saved = copy.deepcopy(hosts.from_leader(storage.read)) if storage else {}
        if storage and hosts.is_leader():
            committed = (np.asarray(saved.get(name, ())).tolist() for name in ("stored", "parameter_ends"))
            store = ImageStore(image_shape, storage.images, storage.most_bytes, *committed)
        else:
            store = ImageStore(image_shape, most_bytes=0 if storage else math.inf)
        kept = storage if hosts.is_leader() else None
        hidden = saved.get("hidden_share", np.zeros(len(examples), np.float32))  # Earlier releases did not save it.
        if not saved:
            errors, seen = np.full((len(examples), 2), np.nan, np.float32), np.zeros_like(examples)
            diagnostics = {name: seen.copy() for name in DIAGNOSTICS}
            return cls(examples.copy(), diagnostics, errors, hidden, np.zeros(2, np.int64), {}, store, kept)
        for name in saved["stages"]:  # Earlier releases measured no distances.
            saved.setdefault(f"{name}.distance", np.full(saved[f"{name}.targets"].shape, np.inf))
        stages = {
            name: StageRecord(*(saved[f"{name}.{field}"] for field in StageRecord._fields)) for name in saved["stages"]
        }
        diagnostics = {name: saved[name] for name in DIAGNOSTICS}
        errors = saved["gradient_errors"]
        return cls(saved["unbroken"], diagnostics, errors, hidden, saved["passes"], stages, store, kept)

    def begin(self, stage: str, targets: np.ndarray, examples: np.ndarray) -> None:
        """Adds a stage with these targets, by (variant, example). Only the mask `examples` gets trials."""
        unknown, targets = np.full(targets.shape, np.nan, np.float32), np.where(examples, targets, SKIP)
        found = np.zeros_like(self.unbroken), np.full(targets.shape, np.inf)
        self.stages[stage] = StageRecord(targets.astype(np.int32), unknown, unknown.copy(), *found)

    def open_trials(self, stage: str, goal: Goal) -> np.ndarray:
        """Returns, by (variant, example), which of the stage's trials have yet to end and can still find something."""
        record = self.stages[stage]
        return np.isnan(record.best_loss) & (record.targets != SKIP) & (self.unbroken | (goal == "smallest"))

    def distances(self, before: str | None = None, examples: Any = slice(None)) -> np.ndarray:
        """Returns, by example, the least distance that all stages have found, or those `before` the one named."""
        least = np.full(self.unbroken[examples].shape, np.inf)
        for name in itertools.takewhile(lambda name: name != before, self.stages):
            least = np.minimum(least, self.stages[name].distance[:, examples].min(0))
        return least

    def record(self, stage: str, outcome: Outcome, eps: float) -> None:
        """Enters a trial that has ended. Its witness breaks the example, unless its distance is over `eps`."""
        record, (variant, example, status, witness, distance) = self.stages[stage], outcome
        record.best_loss[variant, example] = status.best_loss
        record.best_margin[variant, example] = status.best_margin
        for name, seen in self.diagnostics.items():
            seen[example] |= getattr(status, name)
        self.gradient_errors[example] = np.fmax(self.gradient_errors[example], status.gradient_errors)
        self.hidden_share[example] = max(self.hidden_share[example], status.hidden_share)
        if witness is None:
            return
        is_kept = self.unbroken[example]
        if distance is not None:  # Of equally near points the first variant's is kept, whichever ended first.
            record.distance[variant, example] = distance
            is_kept = record.distance[:, example].argmin() == variant and distance < self.distances(stage, example)
        if is_kept:
            self.store.add(example, *witness)
        if self.unbroken[example] and (distance is None or distance <= eps):
            self.unbroken[example], record.broken[example] = False, True

    def save(self) -> None:
        """Saves the images and then the progress, so that the latter never lists an image that is missing."""
        self.store.commit()
        if self.storage:
            arrays = {
                f"{name}.{field}": value for name, r in self.stages.items() for field, value in r._asdict().items()
            }
            arrays |= {"stages": np.array(list(self.stages), str), "stored": np.array(self.store.added, np.int64)}
            arrays |= {"parameter_ends": np.array(self.store.parameter_ends, np.int64)}
            arrays |= self.diagnostics | {"unbroken": self.unbroken, "passes": self.passes}
            arrays |= {"gradient_errors": self.gradient_errors, "hidden_share": self.hidden_share}
            self.storage.arrays.parent.mkdir(parents=True, exist_ok=True)
            files.write_arrays(self.storage.arrays, arrays)
            self.storage.after_save()
