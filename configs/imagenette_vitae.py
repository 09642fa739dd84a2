"""Trains and evaluates ViTAE-S on Imagenette."""

from typing import Any

import arobust


def get_config() -> Any:
    config = arobust.recipe("imagenette")
    config.model.name = "vitae_s"
    config.optimizer.learning_rate = 2.5e-4
    return config
