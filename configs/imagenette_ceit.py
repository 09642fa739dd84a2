"""Trains and evaluates CeiT-T on Imagenette."""

from typing import Any

import arobust


def get_config() -> Any:
    config = arobust.recipe("imagenette")
    config.model.name = "ceit_t"
    config.optimizer.learning_rate = 2.5e-4
    return config
