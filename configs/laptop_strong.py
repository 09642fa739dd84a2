"""Trains the network of `cifar10_fast` for longer, against a stronger attack, and lets it judge two views of an image.

It is not in the paper.
"""

from typing import Any

import arobust


def get_config() -> Any:
    config = arobust.get_config("cifar10_fast")
    config.model.options.mirror = True
    config.data.augmentation = ("shift", "flip")  # With flips alone it overfits, and with `pad_crop` it learns slowly.
    config.train.epochs = 13
    config.train.batch_size = 128
    config.train.average_decay = 0.999
    config.train.monitor_every_epochs = 13
    config.optimizer.learning_rate = 5e-3
    config.attack.mode = "train"  # In evaluation mode, `mirror` would double the attack's cost.
    config.attack.eps = 7 / 255  # It is evaluated at 8/255. Training at that radius costs 2 points of clean accuracy.
    config.attack.steps = 2
    config.attack.relative_step_size = 1.0
    return config
