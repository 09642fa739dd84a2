"""Trains and evaluates ResNeXt-29 on CIFAR-10."""

from typing import Any

import arobust


def get_config() -> Any:
    config = arobust.recipe("cifar10")
    config.model.name = "resnext29_cifar"
    return config
