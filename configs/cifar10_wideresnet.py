"""Trains and evaluates WRN-40-10 on CIFAR-10."""

from typing import Any

import arobust


def get_config() -> Any:
    config = arobust.recipe("cifar10")
    config.model.name = "wrn40_10_cifar"
    return config
