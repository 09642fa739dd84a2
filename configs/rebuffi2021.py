"""TRADES with CutMix and averaging: Rebuffi et al., "Fixing Data Augmentation to Improve Adversarial Robustness".

Published (2021): 86.09% clean and 57.61% under AutoAttack at 8/255, without extra data (the authors' README). The
entries Rebuffi2021Fixing in RobustBench mostly add DDPM images; see `data.extra`. We have not run it at full length.

Departures: the attack takes sign steps, not Adam's. The batch, the average's decay and the schedule are as we read them
in the paper, since the released config is for extra data. Batch statistics span all devices, move in every pass of the
update, decay by 0.9 instead of 0.99, and are averaged with the weights. Biases are exempt from decay, like norms.
"""

from typing import Any

import arobust


def get_config() -> Any:
    config = arobust.recipe("cifar10")
    config.model.name = "dm_wrn_cifar"  # WRN-28-10 with SiLU
    config.data.augmentation = ("pad_crop", "flip")
    config.train.method = "trades"
    config.train.cutmix = True
    config.train.epochs = 400
    config.train.batch_size = 512
    config.train.average_decay = 0.999
    config.optimizer.name = "sgd"
    config.optimizer.learning_rate = 0.2
    config.optimizer.weight_decay = 5e-4
    config.optimizer.nesterov = True
    config.optimizer.decay_norms_and_biases = False
    config.optimizer.schedule = "step"
    config.optimizer.warmup_fraction = 0.0
    config.optimizer.drops = (2 / 3,)
    config.attack.steps = 10
    config.attack.relative_step_size = 0.25
    config.attack.mode = "train"
    config.eval.suite = "autoattack"
    config.eval.norms = ("linf",)
    return config
