"""Each data set's recipe (the config that its experiments start from), and the named variations such as "trades"."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from arobust.attacks.threats import THREATS
from arobust.config import keys, parsing
from arobust.config.schema import Settings
from arobust.errors import unknown

_LARGE_IMAGES = {
    "image_size": 224,
    "test_crop_fraction": 0.875,
    "augmentation": ("random_resized_crop", "flip", "color_jitter"),
    "mean": (0.485, 0.456, 0.406),
    "std": (0.229, 0.224, 0.225),
}

# Differences from the defaults in `schema`.
RECIPES: dict[str, dict[str, Any]] = {
    "cifar10": {},
    "cifar100": {"data": {"mean": (0.5070, 0.4865, 0.4409), "std": (0.2673, 0.2564, 0.2761)}},
    "imagenette": {
        "data": _LARGE_IMAGES,
        "attack": {"steps": 20, "relative_step_size": 1 / 15},
        "eval": {"eps": {"l2": 8.0, "l1": 1600.0}},
    },
    # The paper gives only ImageNet's Linf radius. The attack's steps, the other radii and the augmentation are ours.
    "imagenet": {
        "data": _LARGE_IMAGES,
        "attack": {"eps": 4 / 255, "steps": 3, "relative_step_size": 2 / 3},
        "eval": {"eps": {"linf": 4 / 255, "l2": 4.0, "l1": 800.0}},
    },
    "digits": {
        "data": {"image_size": 8, "augmentation": (), "mean": (0.3,) * 3, "std": (0.4,) * 3},
        "train": {"epochs": 20, "batch_size": 64, "monitor_every_epochs": 4, "monitor_examples": 256}
        | {"log_every_steps": 21, "checkpoint_every_epochs": 10},
        "optimizer": {"learning_rate": 3e-3},
        "attack": {"eps": 0.2, "steps": 5, "relative_step_size": 0.3, "warmup_epochs": 3.0},
        "eval": {"suite": "fast", "eps": {"linf": 0.2, "l2": 1.0, "l1": 4.0}},
    },
}

SEVERAL_NORMS = ("max", "eat", "ramp")  # the methods that take their radii from `train.options`
# Their radii by image size. Those at 32 and 224 px are Croce and Hein's (2022), at which Linf and L1 also cover L2.
_USUAL_RADII = {
    8: {"linf": 0.2, "l2": 1.0, "l1": 4.0},
    32: {"linf": 8 / 255, "l2": 0.5, "l1": 12.0},
    224: {"linf": 4 / 255, "l2": 2.0, "l1": 255.0},
}

VARIATIONS: dict[str, dict[str, Any]] = {
    **{method: {"train.method": method} for method in ("pgd", "trades", "vanilla", "mart", *SEVERAL_NORMS)},
    "awp": {"train.awp_gamma": 0.01},
    "nodecay": {"optimizer.weight_decay": 0.0},
    "autoaugment": {
        "data.augmentation": ("random_resized_crop", "flip", "autoaugment_imagenet", "color_jitter"),
        "attack.warmup_epochs": 20.0,
    },
    # Trains `cifar10_pvtv2` in about an hour on a CPU. Larger networks take longer.
    "short": {
        "data.augmentation": ("flip",),
        "data.validation_examples": 500,
        "train.epochs": 3,
        "train.batch_size": 192,  # Muon's update costs the same for any batch.
        "train.average_decay": 0.99,
        "train.monitor_every_epochs": 0,
        "optimizer.name": "muon",
        "optimizer.learning_rate": 2.5e-3,
        "attack.steps": 1,
        "attack.relative_step_size": 1.25,
        "attack.warmup_epochs": 0.5,
        "eval.suite": "fast",
        "eval.norms": ("linf",),
        "eval.examples": 1000,
    },
}


def recipe(dataset: str) -> ConfigDict:
    """Returns the config that a data set's experiments start from.

    Args:
        dataset: "cifar10", "cifar100", "imagenette", "imagenet" or "digits".

    Returns:
        A locked ConfigDict with every key of docs/configuration.md. Only `model.name` is left for you to set.

    Example:
        >>> config = recipe("cifar10")
        >>> config.model.name = "resnet18_cifar"
        >>> config.attack.steps
        15
    """
    return parsing.to_config(recipe_settings(dataset))


def recipe_settings(dataset: str) -> Settings:
    if dataset not in RECIPES:
        raise unknown("recipe", dataset, RECIPES)
    return parsing.to_settings({"data.name": dataset, **RECIPES[dataset]})


def read(config: ConfigDict | Mapping[str, Any]) -> Settings:
    """Parses a user's config, and notes which of its keys they have chosen."""
    settings, assigned = parsing.to_settings(config), parsing.assigned_keys(config)
    is_copy = assigned >= keys.KEYS.keys()  # A plain copy of a whole config no longer shows what was assigned.
    return dataclasses.replace(settings, chosen=frozenset(departing_keys(settings) if is_copy else assigned))


def departing_keys(settings: Settings) -> set[str]:
    """Returns the keys whose values are not those of the data set's recipe, or of any recipe if it has none."""
    datasets = [settings.data.name] if settings.data.name in RECIPES else RECIPES
    usual = [keys.values(recipe_settings(name)) for name in datasets]
    return {key for key, value in keys.values(settings).items() if all(value != each[key] for each in usual)}


def usual_radii(image_size: int) -> dict[str, float]:
    """Returns the radii against which the methods for several norms train, at the size nearest to this one."""
    return _USUAL_RADII[min(_USUAL_RADII, key=lambda size: abs(math.log(size / max(image_size, 1))))]


def at_training_radii(settings: Settings) -> Settings:
    """Has a method for several norms evaluated at the radii that it trains for, except those that the user chose."""
    if settings.train.method not in SEVERAL_NORMS or not settings.train.epochs:
        return settings
    given = {name: value for name, value in settings.train.options.items() if value is not None}
    radii = {norm: parsing.number(given.get(norm, eps)) for norm, eps in usual_radii(settings.data.image_size).items()}
    # An impossible radius is left for the objective to refuse, under the name that the user gave it.
    valid = {f"eval.eps.{norm}": eps for norm, eps in radii.items() if eps >= 0 and not THREATS[norm].refusal(eps)}
    return parsing.override(settings, {key: eps for key, eps in valid.items() if key not in settings.chosen})
