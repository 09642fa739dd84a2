"""The settings and the length of one training run."""

from dataclasses import dataclass

from arobust.config.schema import AttackSettings, OptimizerSettings, TrainSettings


@dataclass(frozen=True)
class TrainingPlan:
    """Everything that determines how a run trains, apart from the network and the data."""

    seed: int
    steps_per_epoch: int
    train: TrainSettings
    optimizer: OptimizerSettings
    attack: AttackSettings

    @property
    def total_steps(self) -> int:
        return self.steps_per_epoch * self.train.epochs
