"""Trains a robust CIFAR-10 model on a laptop, and evaluates it with standard AutoAttack. It is not in the paper."""

from typing import Any

import arobust


def get_config() -> Any:
    config = arobust.recipe("cifar10")
    config.model.name = "laptop_cnn"
    config.data.augmentation = ("flip",)  # so short a run has no time to overfit
    config.train.epochs = 9
    config.train.batch_size = 256
    config.train.average_decay = 0.99
    config.train.monitor_every_epochs = 3
    config.train.monitor_examples = 256
    config.optimizer.name = "muon"
    config.optimizer.learning_rate = 7e-3
    config.optimizer.warmup_fraction = 0.05
    config.optimizer.weight_decay = 0.1
    # The attack takes one large step from a random start: Wong et al., "Fast is better than free" (2020).
    config.attack.steps = 1
    config.attack.relative_step_size = 1.5
    config.eval.suite = "autoattack"
    config.eval.norms = ("linf",)
    config.eval.examples = 1000
    return config
