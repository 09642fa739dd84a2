"""Trains the network of `cifar10_fast` for about twice as long, against a stronger attack. It is not in the paper."""

from typing import Any

import arobust


def get_config() -> Any:
    config = arobust.get_config("cifar10_fast")
    config.data.validation_examples = 500
    config.train.epochs = 14
    config.train.label_smoothing = 0.1
    config.train.monitor_every_epochs = 7
    config.attack.steps = 2
    config.attack.relative_step_size = 0.8
    config.attack.warmup_epochs = 2.0
    return config
