"""Trains and evaluates a small transformer on scikit-learn's 8x8 digits, for the quickstart study."""

from typing import Any

import arobust


def get_config() -> Any:
    config = arobust.recipe("digits")
    config.model.name = "small_vit"
    return config
