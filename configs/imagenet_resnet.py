"""Trains and evaluates ResNet-101 on ImageNet."""

from typing import Any

import arobust


def get_config() -> Any:
    config = arobust.recipe("imagenet")
    config.model.name = "resnet101"
    return config
