"""TRADES with AWP: Wu et al., "Adversarial Weight Perturbation Helps Robust Generalization" (2020).

Published: 85.36% clean and 56.17% under AutoAttack at 8/255 (the authors' README; Wu2020Adversarial in RobustBench). We
have not run it at full length.

Departures: 1,000 training images are held out to choose the best checkpoint. The clean images pass first, not the
attacked ones, which changes the running statistics a little. The input is normalised.
"""

from typing import Any

import arobust


def get_config() -> Any:
    config = arobust.recipe("cifar10")
    config.model.name = "wrn34_10_cifar"
    config.data.augmentation = ("pad_crop", "flip")
    config.data.validation_examples = 1000
    config.train.method = "trades"
    config.train.awp_gamma = 0.005
    config.train.awp_start_epoch = 9  # the tenth
    config.train.epochs = 200
    config.optimizer.name = "sgd"
    config.optimizer.learning_rate = 0.1
    config.optimizer.weight_decay = 5e-4
    config.optimizer.schedule = "step"
    config.optimizer.warmup_fraction = 0.0
    config.attack.steps = 10
    config.attack.relative_step_size = 0.25
    config.eval.suite = "autoattack"
    config.eval.norms = ("linf",)
    return config
