"""Trains the model of Theorem 1 on the digits, and evaluates it at a radius small enough to certify many images."""

from typing import Any

import arobust


def get_config() -> Any:
    config = arobust.recipe("digits")
    config.model.name = "two_block"
    config.eval.suite = "autoattack"
    config.eval.norms = ("linf",)
    config.eval.eps.linf = 0.05
    return config
