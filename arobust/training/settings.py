"""The `train`, `optimizer` and `attack` sections of a config. The defaults are the paper's CIFAR recipe."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class TrainSettings:
    method: Literal["vanilla", "pgd", "trades"] = "pgd"
    trades_beta: float = 6.0
    epochs: int = 100
    batch_size: int = 128
    accumulation_steps: int = 1
    average_decay: float = 0.0
    log_every_steps: int = 50
    monitor_every_epochs: int = 10
    monitor_examples: int = 1000
    checkpoint_every_epochs: int = 1
    checkpoint_every_minutes: float = 10.0
    keep_checkpoints: int = 2
    profile_steps: int = 0


@dataclass(frozen=True)
class OptimizerSettings:
    name: Literal["adamw", "sgd", "muon"] = "adamw"
    learning_rate: float = 1e-3
    final_learning_rate: float = 5e-6
    warmup_fraction: float = 0.08
    weight_decay: float = 0.05
    momentum: float = 0.9
    clip_norm: float | None = None


@dataclass(frozen=True)
class AttackSettings:
    norm: Literal["linf", "l2", "l1"] = "linf"
    eps: float = 8 / 255
    steps: int = 15
    relative_step_size: float = 0.1
    warmup_epochs: float = 0.0
    mode: Literal["eval", "train"] = "eval"


@dataclass(frozen=True)
class TrainingPlan:
    """All that decides a run's course, apart from the network and the data."""

    seed: int
    steps_per_epoch: int
    train: TrainSettings
    optimizer: OptimizerSettings
    attack: AttackSettings

    @property
    def total_steps(self) -> int:
        return self.steps_per_epoch * self.train.epochs
