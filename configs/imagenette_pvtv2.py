"""Trains and evaluates PVTv2-B2 on Imagenette."""

from typing import Any

import arobust


def get_config() -> Any:
    config = arobust.recipe("imagenette")
    config.model.name = "pvtv2_b2"
    config.optimizer.learning_rate = 2.5e-4
    return config
