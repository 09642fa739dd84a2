"""Trains and evaluates PoolFormer-S24 on Imagenette."""

from typing import Any

import arobust


def get_config() -> Any:
    config = arobust.recipe("imagenette")
    config.model.name = "poolformer_s24"
    config.optimizer.learning_rate = 2.5e-4
    return config
