"""Trains and evaluates CoAtNet-1 on Imagenette."""

from typing import Any

import arobust


def get_config() -> Any:
    config = arobust.recipe("imagenette")
    config.model.name = "coatnet1"
    config.optimizer.learning_rate = 2.5e-4
    return config
