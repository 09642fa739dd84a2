"""Trains and evaluates CCT-14/7x2 on Imagenette."""

from typing import Any

import arobust


def get_config() -> Any:
    config = arobust.recipe("imagenette")
    config.model.name = "cct14"
    config.optimizer.learning_rate = 2.5e-4
    return config
