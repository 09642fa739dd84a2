"""Each data set's recipe (the config that its experiments start from), and the named variations such as "trades"."""

from typing import Any

from ml_collections import ConfigDict

from arobust.config.parsing import to_config, to_settings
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
        "eval": {"suite": "pgd", "eps": {"linf": 0.2, "l2": 1.0, "l1": 4.0}},
    },
}

VARIATIONS: dict[str, dict[str, Any]] = {
    **{method: {"train.method": method} for method in ("pgd", "trades", "vanilla", "mart", "max", "eat", "ramp")},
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
    return to_config(recipe_settings(dataset))


def recipe_settings(dataset: str) -> Settings:
    if dataset not in RECIPES:
        raise unknown("recipe", dataset, RECIPES)
    return to_settings({"data.name": dataset, **RECIPES[dataset]})
