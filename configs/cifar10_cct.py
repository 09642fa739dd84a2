"""Trains and evaluates CCT-7/3x1 on CIFAR-10."""

from typing import Any

import arobust


def get_config() -> Any:
    config = arobust.recipe("cifar10")
    config.model.name = "cct7_cifar"
    config.optimizer.learning_rate = 2.5e-4
    return config
