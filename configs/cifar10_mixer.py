"""Trains and evaluates MLP-Mixer on CIFAR-10."""

from typing import Any

import arobust


def get_config() -> Any:
    config = arobust.recipe("cifar10")
    config.model.name = "mixer_cifar"
    config.optimizer.learning_rate = 2.5e-4
    return config
