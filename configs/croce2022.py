"""E-AT's fine-tuning of a Linf model for three norms: Croce and Hein, "Adversarial Robustness against Multiple and
Single lp-Threat Models via Quick Fine-Tuning of Robust Classifiers" (2022).

Published: 82.7% clean and 42.2% in the worst case over Linf 8/255, L2 0.5 and L1 12 under AutoAttack (Jiang and Singh,
arXiv 2402.06827, Table 24). We have not run it at full length. Run `wong2020` first, or set model.weights to another
PreActResNet-18; for a larger network the authors use a rate of 0.01.

Departures: the authors start from a network with softplus that was trained with ten attack steps, which is more robust.
"""

from typing import Any

import arobust


def get_config() -> Any:
    config = arobust.recipe("cifar10")
    config.model.name = "preactresnet_cifar"
    config.model.options.shortcut = "raw"
    config.model.weights = "./runs/wong2020"
    config.data.augmentation = ("pad_crop", "flip")
    config.train.method = "eat"
    config.train.epochs = 3
    config.optimizer.name = "sgd"
    config.optimizer.learning_rate = 0.05
    config.optimizer.weight_decay = 5e-4
    config.optimizer.schedule = "step"
    config.optimizer.warmup_fraction = 0.0
    config.optimizer.drops = (1 / 3, 2 / 3)
    config.attack.steps = 10
    config.eval.suite = "autoattack"
    config.eval.eps.l2 = 0.5
    config.eval.eps.l1 = 12.0
    return config
