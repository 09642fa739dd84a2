"""Trains and evaluates PreActResNet-50 on CIFAR-10."""

from typing import Any

import arobust


def get_config() -> Any:
    config = arobust.recipe("cifar10")
    config.model.name = "preactresnet50_cifar"
    return config
