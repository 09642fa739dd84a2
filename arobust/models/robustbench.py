"""Describes the five families of CIFAR networks that most of RobustBench's checkpoints belong to.

Croce et al., "RobustBench: a standardized adversarial robustness benchmark" (2021). A checkpoint holds only names and
tensors, so this file also records what it leaves out: above all, how the pixels were normalised.
"""

from typing import NamedTuple

from arobust.models import resnet
from arobust.models.pytorch import RESNET_BRANCH_NAMES, Renames

# The (mean, deviation) of each channel.
Statistics = tuple[tuple[float, float, float], tuple[float, float, float]]

RAW_PIXELS: Statistics = ((0.0, 0.0, 0.0), (1.0, 1.0, 1.0))
_CIFAR10: Statistics = ((0.4914, 0.4822, 0.4465), (0.2471, 0.2435, 0.2616))
_CIFAR100: Statistics = ((0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762))


class Family(NamedTuple):
    """Describes one family of PyTorch networks."""

    title: str  # its name in RobustBench
    names: Renames  # from our parameter paths to the names in its state dicts
    normalises: bool  # whether most of its entries normalise the pixels
    # An option that the tensors do not show: its name, its values, and the network that takes it.
    doubt: tuple[str, tuple[str, ...], str] | None = None

    def statistics(self, num_classes: int) -> Statistics:
        """Returns the normalisation of most of its entries: those for CIFAR-100 at 100 classes, else for CIFAR-10."""
        if not self.normalises:
            return RAW_PIXELS
        return _CIFAR100 if num_classes == 100 else _CIFAR10


_ACTIVATION = "activation", ("silu", "relu")
_DEEPMIND_NAMES: Renames = (
    (r"branch\.(\d)\.norm", r"batchnorm_\1"),
    (r"raw_shortcut", "shortcut"),
    (r"^norm", "batchnorm"),
    (r"^head", "logits"),
)

_WIDE_RESNET_NAMES: Renames = (
    *RESNET_BRANCH_NAMES,
    (r"^stem", "conv1"),
    (r"^stages\.(\d)", lambda match: f"block{int(match[1]) + 1}.layer"),
    (r"shortcut", "convShortcut"),
    (r"^norm", "bn1"),
    (r"^head", "fc"),
)
_DM_WIDE_RESNET_NAMES: Renames = (
    *_DEEPMIND_NAMES,
    (r"^first_conv", "init_conv"),
    (r"^stages\.(\d)", r"layer.\1.block"),
    (r"branch\.(\d)\.conv", r"conv_\1"),
)
_DM_PREACT_RESNET_NAMES: Renames = (
    *_DEEPMIND_NAMES,
    (r"^first_conv", "conv_2d"),
    (r"^stages\.(\d)", r"layer_\1"),
    (r"branch\.(\d)\.conv", lambda match: f"conv_2d_{int(match[1]) + 1}"),
)
# The two ResNets have torchvision's names, except for the shortcuts and the head.
_RESNET_NAMES: Renames = (*resnet.PYTORCH_NAMES, (r"downsample", "shortcut"), (r"^fc", "linear"))
_PREACT_RESNET_NAMES: Renames = (
    *_RESNET_NAMES,
    (r"^stem", "conv1"),
    (r"(raw_)?shortcut", "shortcut.0"),
    (r"^norm", "bn"),
)

WIDE_RESNET = Family("WideResNet", _WIDE_RESNET_NAMES, normalises=False)
DM_WIDE_RESNET = Family("DMWideResNet", _DM_WIDE_RESNET_NAMES, normalises=True, doubt=(*_ACTIVATION, "dm_wrn_cifar"))
DM_PREACT_RESNET = Family(
    "DMPreActResNet", _DM_PREACT_RESNET_NAMES, normalises=True, doubt=(*_ACTIVATION, "dm_preactresnet_cifar")
)
PREACT_RESNET = Family(
    "PreActResNet",
    _PREACT_RESNET_NAMES,
    normalises=True,
    doubt=("shortcut", ("activated", "raw"), "preactresnet_cifar"),
)
RESNET = Family("ResNet", _RESNET_NAMES, normalises=False)
