"""Trains and evaluates CvT-13 on CIFAR-100."""

from typing import Any

import arobust


def get_config() -> Any:
    config = arobust.recipe("cifar100")
    config.model.name = "cvt13_cifar"
    config.optimizer.learning_rate = 2.5e-4
    return config
