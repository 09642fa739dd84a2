"""Trains and evaluates VGG-16 on CIFAR-10."""

from typing import Any

import arobust


def get_config() -> Any:
    config = arobust.recipe("cifar10")
    config.model.name = "vgg16_cifar"
    return config
