"""One-step training: Wong et al., "Fast is better than free: Revisiting adversarial training" (2020).

Published: 83.34% clean and 43.21% under AutoAttack at 8/255 (RobustBench, Wong2020Fast). We have not run it at full
length.

Departures: the attack does not move the running statistics, the arithmetic is float32 instead of mixed, and the input
is normalised with the recipe's deviation. The authors' script defaults to 15 epochs; we take the model to have had 30.
"""

from typing import Any

import arobust


def get_config() -> Any:
    config = arobust.recipe("cifar10")
    config.model.name = "preactresnet_cifar"
    config.model.options.shortcut = "raw"
    config.data.augmentation = ("pad_crop", "flip")
    config.train.epochs = 30
    config.train.monitor_every_epochs = 1  # for the alarm on catastrophic overfitting
    config.optimizer.name = "sgd"
    config.optimizer.learning_rate = 0.2
    config.optimizer.weight_decay = 5e-4
    config.optimizer.schedule = "triangle"
    config.optimizer.warmup_fraction = 0.5
    config.optimizer.final_learning_rate = 0.0
    config.optimizer.peak_momentum = 0.8
    config.attack.steps = 1
    config.attack.relative_step_size = 1.25
    config.attack.mode = "train"
    config.eval.suite = "autoattack"
    config.eval.norms = ("linf",)
    return config
