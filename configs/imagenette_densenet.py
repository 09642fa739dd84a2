"""Trains and evaluates DenseNet-201 on Imagenette."""

from typing import Any

import arobust


def get_config() -> Any:
    config = arobust.recipe("imagenette")
    config.model.name = "densenet201"
    return config
