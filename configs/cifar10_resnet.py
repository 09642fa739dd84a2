"""Trains and evaluates ResNet-50 on CIFAR-10."""

from typing import Any

import arobust


def get_config() -> Any:
    config = arobust.recipe("cifar10")
    config.model.name = "resnet50_cifar"
    return config
