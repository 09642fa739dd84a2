"""Every config key, with its type, range and default. The defaults are the paper's CIFAR-10 recipe.

docs/configuration.md says what each key means. A key that a stored run lacks takes its default, so a new key's
default must mean "as before". None, where a key allows it, is always in range.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, make_dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, NewType

from arobust.attacks.threats import CONVEX_BALLS, THREATS


class Range(NamedTuple):
    """The values that a key allows, in words that complete "It must be ..." and as a test."""

    wanted: str
    holds: Callable[[Any], bool]


ABOVE_0 = Range("above 0", lambda value: value > 0)
AT_LEAST_0 = Range("at least 0", lambda value: value >= 0)
FROM_0_BELOW_1 = Range("at least 0 and below 1", lambda value: 0 <= value < 1)
ABOVE_0_UP_TO_1 = Range("above 0 and at most 1", lambda value: 0 < value <= 1)
EACH_BETWEEN_0_AND_1 = Range("shares of the run, each between 0 and 1", lambda shares: all(0 < x < 1 for x in shares))
SEED = Range("from 0 to 2**31 - 1", lambda value: 0 <= value < 2**31)
CHECKPOINT = Range("last, best, all or a step", lambda word: word in ("last", "best", "all") or word.isdecimal())
THREE_IN_0_TO_1 = Range("three numbers in [0, 1]", lambda rgb: len(rgb) == 3 and 0 <= min(rgb) <= max(rgb) <= 1)
THREE_ABOVE_0 = Range("three positive numbers", lambda rgb: len(rgb) == 3 and min(rgb) > 0)

# Marks a key, or a whole section, that does not affect the trained weights, and so may change when a run resumes.
MAY_CHANGE = "may change"
# Marks a field of `Settings` that tells where the values came from, and is no config key.
NO_KEY = "no key"

if TYPE_CHECKING:
    Norm = str
    ThreatName = str
    Radii = Any
else:
    Norm, ThreatName = Literal[CONVEX_BALLS], Literal[tuple(THREATS)]
    Radii = make_dataclass("Radii", [(name, float, kind.default_eps) for name, kind in THREATS.items()], frozen=True)
    Radii.__module__ = __name__
# One of our names, in any case, or a user's "package.module:name".
Name = NewType("Name", str)
Names = NewType("Names", str)


@dataclass(frozen=True)
class ModelSettings:
    name: str = ""  # a name in models/zoo.py, or a factory
    options: dict[str, Any] = field(default_factory=dict)  # keyword arguments of the network, under any names
    weights: str = ""
    dtype: Literal["float32", "bfloat16"] = "float32"
    fused_attention: bool = False
    rematerialize: Annotated[bool, MAY_CHANGE] = False


@dataclass(frozen=True)
class DataSettings:
    name: str = "cifar10"  # a name in data/datasets/catalog.py, or "tfds:NAME"
    dir: Annotated[str, MAY_CHANGE] = ""
    test_list: str = ""
    exif_rotation: bool = True
    class_order: Literal["numeric", "alphabetical"] | None = None
    train_examples: Annotated[int | None, ABOVE_0] = None
    validation_examples: Annotated[int, AT_LEAST_0] = 0
    extra: Annotated[str, MAY_CHANGE] = ""  # Like `dir`, it may move, and what it holds is checked.
    extra_fraction: Annotated[float, FROM_0_BELOW_1] = 0.0
    image_size: Annotated[int, ABOVE_0] = 32
    test_crop_fraction: Annotated[float, ABOVE_0_UP_TO_1] = 1.0
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    workers: Annotated[int | None, ABOVE_0, MAY_CHANGE] = None
    augmentation: tuple[str, ...] = ("autoaugment_cifar10", "pad_crop", "flip")
    mean: Annotated[tuple[float, ...], THREE_IN_0_TO_1] = (0.4914, 0.4822, 0.4465)
    std: Annotated[tuple[float, ...], THREE_ABOVE_0] = (0.2023, 0.1994, 0.2010)


@dataclass(frozen=True)
class TrainSettings:
    method: Name = Name("pgd")  # a name in training/objectives/, or a user's objective
    options: dict[str, Any] = field(default_factory=dict)  # keyword arguments of the objective
    trades_beta: Annotated[float, AT_LEAST_0] = 6.0
    awp_gamma: Annotated[float, AT_LEAST_0] = 0.0
    awp_start_epoch: Annotated[float, AT_LEAST_0] = 0.0
    label_smoothing: Annotated[float, FROM_0_BELOW_1] = 0.0
    cutmix: bool = False
    freeze: tuple[str, ...] = ()
    epochs: Annotated[int, AT_LEAST_0] = 100
    batch_size: Annotated[int, ABOVE_0] = 128
    accumulation_steps: Annotated[int, ABOVE_0] = 1
    average_decay: Annotated[float, FROM_0_BELOW_1] = 0.0
    log_every_steps: Annotated[int, ABOVE_0, MAY_CHANGE] = 50
    monitor_every_epochs: Annotated[int, AT_LEAST_0, MAY_CHANGE] = 10
    monitor_examples: Annotated[int, ABOVE_0, MAY_CHANGE] = 1000
    checkpoint_every_epochs: Annotated[int, ABOVE_0, MAY_CHANGE] = 1
    checkpoint_every_minutes: Annotated[float, ABOVE_0, MAY_CHANGE] = 10.0
    keep_checkpoints: Annotated[int, ABOVE_0, MAY_CHANGE] = 2
    profile_steps: Annotated[int, AT_LEAST_0, MAY_CHANGE] = 0


@dataclass(frozen=True)
class OptimizerSettings:
    name: Name = Name("adamw")  # a name in training/optimizer.py, or a user's function
    schedule: Literal["cosine", "step", "triangle", "one_cycle"] = "cosine"
    learning_rate: Annotated[float, AT_LEAST_0] = 1e-3
    final_learning_rate: Annotated[float, AT_LEAST_0] = 5e-6
    warmup_fraction: Annotated[float, FROM_0_BELOW_1] = 0.08
    drops: Annotated[tuple[float, ...], EACH_BETWEEN_0_AND_1] = (0.5, 0.75)
    weight_decay: Annotated[float, AT_LEAST_0] = 0.05
    decay_norms_and_biases: bool = True
    momentum: Annotated[float, FROM_0_BELOW_1] = 0.9
    peak_momentum: Annotated[float | None, FROM_0_BELOW_1] = None
    nesterov: bool = False
    clip_norm: Annotated[float | None, ABOVE_0] = None

    @property
    def is_cyclic(self) -> bool:
        return self.schedule in ("triangle", "one_cycle")


@dataclass(frozen=True)
class AttackSettings:
    """The attack that training uses."""

    norm: Norm = "linf"
    eps: float = 8 / 255  # a radius in `norm`
    steps: Annotated[int, ABOVE_0] = 15
    relative_step_size: Annotated[float, ABOVE_0] = 0.1
    warmup_epochs: Annotated[float, AT_LEAST_0] = 0.0
    mode: Literal["eval", "train"] = "eval"

    @property
    def radii(self) -> dict[str, float]:
        """The one radius, by its norm."""
        return {self.norm: self.eps}


@dataclass(frozen=True)
class EvalSettings:
    # Names in evaluation/suites/, or users' attacks as "package.module:name", with commas between them.
    suite: Names = Names("paper,fast")
    norms: tuple[ThreatName, ...] = CONVEX_BALLS
    eps: Radii = field(default_factory=lambda: Radii())
    checkpoint: Annotated[Name, CHECKPOINT] = Name("last")
    targets: Literal["next", "random"] | None = None
    examples: Annotated[int | None, ABOVE_0] = None
    batch_size: Annotated[int | None, ABOVE_0] = None
    search_precision: Literal["default", "highest"] = "default"
    curves: bool = False
    corruptions: bool = False
    corruptions_dir: str = ""
    store_megabytes: Annotated[float, AT_LEAST_0] = 1000.0

    @property
    def radii(self) -> dict[str, float]:
        """The radius of each threat that is evaluated."""
        return {norm: eps for norm, eps in vars(self.eps).items() if norm in self.norms}


@dataclass(frozen=True)
class Settings:
    """A config after parsing: frozen, and with every value of its key's type."""

    seed: Annotated[int, SEED] = 0
    model: ModelSettings = field(default_factory=ModelSettings)
    data: DataSettings = field(default_factory=DataSettings)
    train: TrainSettings = field(default_factory=TrainSettings)
    optimizer: OptimizerSettings = field(default_factory=OptimizerSettings)
    attack: AttackSettings = field(default_factory=AttackSettings)
    eval: Annotated[EvalSettings, MAY_CHANGE] = field(default_factory=EvalSettings)
    # The keys that the user has set, by a flag or in a config of their own, even if to the recipe's value.
    chosen: Annotated[frozenset[str], NO_KEY] = field(default=frozenset(), compare=False)
    # Whether its run was begun in format 1, and so keeps that release's rules for data, weights and Muon.
    is_from_format_1: Annotated[bool, NO_KEY] = field(default=False, compare=False)

    @property
    def extra_per_batch(self) -> int:
        """How many images of each training batch come from `data.extra`."""
        return int(round(self.data.extra_fraction * self.train.batch_size, 6))  # 0.29 * 100 is just under 29
