"""Trains and evaluates ResNet-50 on CIFAR-100."""

from typing import Any

import arobust


def get_config() -> Any:
    config = arobust.recipe("cifar100")
    config.model.name = "resnet50_cifar"
    return config
