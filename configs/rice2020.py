"""PGD training with early stopping: Rice et al., "Overfitting in Adversarially Robust Deep Learning" (2020).

Published: 85.34% clean and 53.42% under AutoAttack at 8/255 (RobustBench, Rice2020Overfitting). That is of the best
checkpoint, which is the one evaluated here. We have not run it at full length.

Departures: the best epoch is chosen by PGD-20 on held-out training images, where the authors' script uses PGD-10 on the
test set. The attack does not move the running statistics. The input is normalised with the recipe's deviation.
"""

from typing import Any

import arobust


def get_config() -> Any:
    config = arobust.recipe("cifar10")
    config.model.name = "wrn_cifar"
    config.model.options.depth = 34
    config.model.options.width = 20
    config.data.augmentation = ("reflect_pad_crop", "flip")
    config.data.validation_examples = 1000
    config.train.epochs = 200
    config.optimizer.name = "sgd"
    config.optimizer.learning_rate = 0.1
    config.optimizer.weight_decay = 5e-4
    config.optimizer.schedule = "step"
    config.optimizer.warmup_fraction = 0.0
    config.attack.steps = 10
    config.attack.relative_step_size = 0.25
    config.attack.mode = "train"
    config.eval.suite = "autoattack"
    config.eval.norms = ("linf",)
    config.eval.checkpoint = "best"
    return config
