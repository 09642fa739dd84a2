"""Trains and evaluates VGG-16 on Imagenette."""

from typing import Any

import arobust


def get_config() -> Any:
    config = arobust.recipe("imagenette")
    config.model.name = "vgg16"
    return config
