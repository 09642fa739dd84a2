"""Trains and evaluates BoTNet-50 on CIFAR-10."""

from typing import Any

import arobust


def get_config() -> Any:
    config = arobust.recipe("cifar10")
    config.model.name = "botnet50_cifar"
    config.optimizer.learning_rate = 2.5e-4
    return config
