"""Trains and evaluates Swin-T on CIFAR-10."""

from typing import Any

import arobust


def get_config() -> Any:
    config = arobust.recipe("cifar10")
    config.model.name = "swin_t_cifar"
    config.optimizer.learning_rate = 2.5e-4
    return config
