"""Trains and evaluates DenseNet on CIFAR-10."""

from typing import Any

import arobust


def get_config() -> Any:
    config = arobust.recipe("cifar10")
    config.model.name = "densenet_cifar"
    return config
