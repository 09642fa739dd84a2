"""Trains and evaluates ResNet-50 on Imagenette."""

from typing import Any

import arobust


def get_config() -> Any:
    config = arobust.recipe("imagenette")
    config.model.name = "resnet50"
    return config
