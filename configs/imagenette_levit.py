"""Trains and evaluates LeViT-256 on Imagenette."""

from typing import Any

import arobust


def get_config() -> Any:
    config = arobust.recipe("imagenette")
    config.model.name = "levit256"
    config.optimizer.learning_rate = 2.5e-4
    return config
