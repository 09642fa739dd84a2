"""Fine-tunes the run of `laptop_strong` for Linf, L2 and L1 together, with E-AT. It is not in the paper."""

from typing import Any

import arobust


def get_config() -> Any:
    config = arobust.recipe("cifar10")
    config.model.name = "laptop_cnn"
    config.model.options.mirror = True
    config.model.weights = "./runs/laptop_strong"
    config.data.augmentation = ("shift", "flip")
    config.train.method = "eat"
    config.train.epochs = 2
    config.train.batch_size = 256
    config.train.monitor_every_epochs = 2
    config.train.monitor_examples = 256
    config.optimizer.name = "muon"
    config.optimizer.learning_rate = 2e-3
    config.optimizer.weight_decay = 0.1
    config.attack.mode = "train"  # In evaluation mode, `mirror` would double the attack's cost.
    config.attack.steps = 5
    config.eval.suite = "fast"
    config.eval.eps.l2 = 0.5
    config.eval.eps.l1 = 12.0
    config.eval.examples = 1000
    return config
