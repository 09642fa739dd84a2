"""Trains and evaluates WideResNet-50-2 on Imagenette."""

from typing import Any

import arobust


def get_config() -> Any:
    config = arobust.recipe("imagenette")
    config.model.name = "wide_resnet50"
    return config
