"""Trains and evaluates ViT-B/16 on ImageNet."""

from typing import Any

import arobust


def get_config() -> Any:
    config = arobust.recipe("imagenet")
    config.model.name = "vit_b16"
    config.optimizer.learning_rate = 2.5e-4
    return config
