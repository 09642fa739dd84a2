"""Trains and evaluates ResNeXt-50 on Imagenette."""

from typing import Any

import arobust


def get_config() -> Any:
    config = arobust.recipe("imagenette")
    config.model.name = "resnext50"
    return config
