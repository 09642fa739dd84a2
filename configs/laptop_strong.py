"""Trains the network of `cifar10_fast` for over twice as long, against a stronger attack. It is not in the paper."""

from typing import Any

import arobust


def get_config() -> Any:
    config = arobust.get_config("cifar10_fast")
    config.data.augmentation = ("pad_crop", "flip")  # With flips alone, it overfits from the seventh epoch on.
    config.data.validation_examples = 500
    config.train.epochs = 15
    config.train.monitor_every_epochs = 15
    config.attack.steps = 2
    config.attack.relative_step_size = 1.0
    return config
