"""The whole job in small: a CNN on scikit-learn's 8x8 digits. It needs no download."""

from typing import Any

import arobust


def get_config() -> Any:
    config = arobust.recipe("digits")
    config.model.name = "small_cnn"
    return config
