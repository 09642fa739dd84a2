"""Every config key, with its type and default. The defaults are the paper's CIFAR-10 recipe.

A key that a stored run lacks takes its default, so a new key's default must mean "as before".
"""

from dataclasses import dataclass, field
from typing import Literal

from arobust.models.zoo import CIFAR10_STATISTICS
from arobust.training.settings import AttackSettings, OptimizerSettings, TrainSettings


@dataclass(frozen=True)
class ModelSettings:
    name: str = ""
    weights: str = ""
    dtype: Literal["float32", "bfloat16"] = "float32"
    fused_attention: bool = False
    rematerialize: bool = False


@dataclass(frozen=True)
class DataSettings:
    name: str = "cifar10"
    dir: str = ""
    train_examples: int | None = None
    image_size: int = 32
    test_crop_fraction: float = 1.0
    workers: int | None = None
    augmentation: tuple[str, ...] = ("autoaugment_cifar10", "pad_crop", "flip")
    mean: tuple[float, ...] = CIFAR10_STATISTICS[0]
    std: tuple[float, ...] = CIFAR10_STATISTICS[1]


@dataclass(frozen=True)
class Radii:
    linf: float = 8 / 255
    l2: float = 1.5
    l1: float = 40.0


@dataclass(frozen=True)
class EvalSettings:
    suite: str = "paper"
    norms: tuple[Literal["linf", "l2", "l1"], ...] = ("linf", "l2", "l1")
    eps: Radii = field(default_factory=Radii)
    examples: int | None = None
    batch_size: int | None = None
    curves: bool = False
    corruptions: bool = False
    corruptions_dir: str = ""
    store_megabytes: float = 1000.0

    @property
    def radii(self) -> dict[str, float]:
        return {norm: eps for norm, eps in vars(self.eps).items() if norm in self.norms}


@dataclass(frozen=True)
class Settings:
    seed: int = 0
    model: ModelSettings = field(default_factory=ModelSettings)
    data: DataSettings = field(default_factory=DataSettings)
    train: TrainSettings = field(default_factory=TrainSettings)
    optimizer: OptimizerSettings = field(default_factory=OptimizerSettings)
    attack: AttackSettings = field(default_factory=AttackSettings)
    eval: EvalSettings = field(default_factory=EvalSettings)
