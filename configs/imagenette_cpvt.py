"""Trains and evaluates CPVT-S on Imagenette."""

from typing import Any

import arobust


def get_config() -> Any:
    config = arobust.recipe("imagenette")
    config.model.name = "cpvt_s"
    config.optimizer.learning_rate = 2.5e-4
    return config
