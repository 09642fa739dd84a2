"""Writes the Python that builds a network's PyTorch equivalent from torchvision's, timm's or RobustBench's classes."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from arobust.models import preactresnet, resnet, vit, zoo
from arobust.models.pytorch import TIMM_ARCHITECTURES, Renames


class Equivalent(NamedTuple):
    """Holds lines that set the variable `network`, given the module `torch`, and the way to its tensors' names."""

    lines: list[str]
    names: Renames


class _Wanted(NamedTuple):
    name: str
    classes: int
    size: int
    options: Mapping[str, Any]


def find(name: str, classes: int, image_size: int, options: Mapping[str, Any]) -> Equivalent | None:
    """Returns the equivalent of a network, or None if no library has one at this image size and with these options."""
    if not (entry := zoo.MODELS.get(name)):
        return None
    wanted = _Wanted(name, classes, image_size, _FIXED_OPTIONS.get(name) or zoo.resolve_options(name, options))
    if entry.pytorch_names:
        is_resizable = entry.family not in ("levit", "swin", "vgg") or image_size == entry.image_size
        return Equivalent(_BUILDERS.get(name, _timm)(wanted), entry.pytorch_names) if is_resizable else None
    # RobustBench's classes pool with a fixed window.
    lines = entry.robustbench and image_size == 32 and _robustbench(entry.robustbench.title, wanted)
    return Equivalent(lines, entry.robustbench.names) if lines and entry.robustbench else None


def _call(function: str, *positional: object, **keywords: object) -> str:
    arguments = [*map(str, positional), *(f"{key}={value}" for key, value in keywords.items())]
    return f"network = {function}({', '.join(arguments)})"


def _torchvision(architecture: str, wanted: _Wanted) -> list[str]:
    return ["import torchvision", _call(f"torchvision.models.{architecture}", num_classes=wanted.classes)]


def _timm(wanted: _Wanted, architecture: str = "", **more: object) -> list[str]:
    architecture = architecture or TIMM_ARCHITECTURES[wanted.name][0]
    return ["import timm", _call("timm.create_model", repr(architecture), num_classes=wanted.classes, **more)]


def _cifar_resnet(architecture: str, wanted: _Wanted) -> list[str]:
    stem = "network.conv1, network.maxpool = torch.nn.Conv2d(3, 64, 3, padding=1, bias=False), torch.nn.Identity()"
    return [*_torchvision(architecture, wanted), stem]


def _cifar_vgg(wanted: _Wanted) -> list[str]:
    return [
        "from torchvision.models import vgg",
        "network = torch.nn.Sequential()",
        "network.features = vgg.make_layers(vgg.cfgs['D'], batch_norm=True)",
        f"network.flatten, network.classifier = torch.nn.Flatten(), torch.nn.Linear(512, {wanted.classes})",
    ]


def _vit(size: vit.Size, wanted: _Wanted) -> list[str]:
    spelled = {"patch": "patch_size", "width": "embed_dim", "depth": "depth"}
    changed = {spelled[key]: value for key, value in wanted.options.items() if value != getattr(size, key)}
    return _timm(wanted, img_size=wanted.size, **changed)


def _poolformer(wanted: _Wanted) -> list[str]:
    return [
        *_timm(wanted, wanted.name.removesuffix("_cifar")),
        *["network.stem.conv = torch.nn.Conv2d(3, 64, 2, stride=2, padding=2)"] * wanted.name.endswith("_cifar"),
        "head = network.head = torch.nn.Sequential()",
        "head.norm, head.pool = torch.nn.GroupNorm(1, 512), torch.nn.AdaptiveAvgPool2d(1)",
        f"head.flatten, head.fc = torch.nn.Flatten(), torch.nn.Linear(512, {wanted.classes})",
        "network.forward_head = head.forward",
    ]


def _cifar_levit(wanted: _Wanted) -> list[str]:
    strides = "network.stem.conv1.linear.stride = network.stem.conv2.linear.stride = (1, 1)"
    return [*_timm(wanted, "levit_128s", distilled=False, img_size=128), strides]


def _robustbench(title: str, wanted: _Wanted) -> list[str] | None:
    options, depth, shared = wanted.options, wanted.options["depth"], {"num_classes": wanted.classes}
    blocks, imported = list((resnet.BASIC_DEPTHS | resnet.BOTTLENECK_DEPTHS).get(depth, ())), title
    if title.startswith("DM"):  # These normalise by themselves, which is turned off.
        activation = {"silu": "torch.nn.SiLU", "relu": "torch.nn.ReLU"}[options["activation"]]
        shared |= {"activation_fn": activation, "mean": (0.0,) * 3, "std": (1.0,) * 3}  # type: ignore[dict-item]
    if title == "WideResNet":
        file, call = "wide_resnet", _call(title, depth=depth, widen_factor=options["width"], **shared)
    elif title == "DMWideResNet":
        file, call = "dm_wide_resnet", _call(title, depth=depth, width=options["width"], **shared)
    elif options["width"] != 1:
        return None
    elif title == "DMPreActResNet" and depth in (18, 34):
        file, call = "dm_wide_resnet", _call(title, depth=depth, **shared)
    elif title == "ResNet":
        block = "BasicBlock" if depth in resnet.BASIC_DEPTHS else "Bottleneck"
        file, call, imported = "resnet", _call(title, block, blocks, **shared), f"{block}, {title}"
    elif title == "PreActResNet" and depth in resnet.BASIC_DEPTHS:
        more = {"bn_before_fc": options["final_norm"], "out_shortcut": not preactresnet.has_raw_shortcuts(options)}
        file, call, imported = "resnet", _call(title, "PreActBlock", blocks, **shared, **more), f"PreActBlock, {title}"
    else:
        return None
    return [f"from robustbench.model_zoo.architectures.{file} import {imported}", call]


# Any other network with `pytorch_names` is its first of `TIMM_ARCHITECTURES`, as it is.
_BUILDERS: dict[str, Callable[[_Wanted], list[str]]] = {
    **{name: partial(_torchvision, name) for name in ("resnet18", "resnet50", "resnet101", "densenet201")},
    **{f"{name}_cifar": partial(_cifar_resnet, name) for name in ("resnet18", "resnet50")},
    "resnext50": partial(_torchvision, "resnext50_32x4d"),
    "wide_resnet50": partial(_torchvision, "wide_resnet50_2"),
    "vgg16": partial(_torchvision, "vgg16_bn"),
    "vgg16_cifar": _cifar_vgg,
    "vit_s16": partial(_vit, vit.SMALL_16),
    "vit_b16": partial(_vit, vit.BASE_16),
    "mixer_s16": lambda wanted: _timm(wanted, img_size=wanted.size),
    "poolformer_s12_cifar": _poolformer,
    "poolformer_s24": _poolformer,
    "levit128s_cifar": _cifar_levit,
    "levit256": partial(_timm, distilled=False),
    "pvtv2_b1_cifar": partial(_timm, linear=True),
}
# What the networks of one fixed size are, in the options of their family.
_FIXED_OPTIONS: dict[str, dict[str, Any]] = {
    "wrn28_10_cifar": {"depth": 28, "width": 10},
    "wrn34_10_cifar": {"depth": 34, "width": 10},
    "preactresnet18_cifar": {"depth": 18, "width": 1, "final_norm": True, "shortcut": "activated"},
}
