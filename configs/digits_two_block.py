"""The model of Theorem 1 on the digits, at a radius where its certificate says something."""

from typing import Any

import arobust


def get_config() -> Any:
    config = arobust.recipe("digits")
    config.model.name = "two_block"
    config.eval.suite = "autoattack"
    config.eval.norms = ("linf",)
    config.eval.eps.linf = 0.05
    return config
