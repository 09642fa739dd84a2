"""The settings and the length of one training run."""

import functools
from dataclasses import dataclass

from arobust.attacks.threats import threat_model
from arobust.config.schema import AttackSettings, OptimizerSettings, TrainSettings
from arobust.training import objectives


@dataclass(frozen=True)
class TrainingPlan:
    """Everything that determines how a run trains, apart from the network and the images themselves."""

    seed: int
    steps_per_epoch: int
    train: TrainSettings
    optimizer: OptimizerSettings
    attack: AttackSettings
    image_size: int
    classes: int
    is_from_format_1: bool = False  # Muon then knows a matrix by the name `kernel` alone, as it did in that release.

    @property
    def total_steps(self) -> int:
        return self.steps_per_epoch * self.train.epochs

    @property
    def routine_checkpoints(self) -> list[int]:
        """The steps that `train.checkpoint_every_epochs` saves, and the last."""
        interval = max(self.steps_per_epoch * self.train.checkpoint_every_epochs, 1)
        return [*range(interval, self.total_steps, interval), self.total_steps]

    @property
    def kept_checkpoints(self) -> list[int]:
        """The routine steps that `train.keep_checkpoints` leaves at the end."""
        return self.routine_checkpoints[-self.train.keep_checkpoints :]

    @functools.cached_property
    def objective(self) -> objectives.Objective:
        return objectives.build(self.train, self.image_size)

    @property
    def radii(self) -> dict[str, float]:
        """The radius of each norm that the run trains against. It is empty if there is no attack."""
        if self.objective.radii is None:
            return self.attack.radii
        return {norm: threat_model(norm, eps).eps for norm, eps in self.objective.radii.items()}
