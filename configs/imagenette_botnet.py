"""Trains and evaluates BoTNet-50 on Imagenette."""

from typing import Any

import arobust


def get_config() -> Any:
    config = arobust.recipe("imagenette")
    config.model.name = "botnet50"
    config.optimizer.learning_rate = 2.5e-4
    return config
