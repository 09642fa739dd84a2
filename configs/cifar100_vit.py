"""Trains and evaluates ViT on CIFAR-100."""

from typing import Any

import arobust


def get_config() -> Any:
    config = arobust.recipe("cifar100")
    config.model.name = "vit_cifar"
    config.optimizer.learning_rate = 2.5e-4
    return config
