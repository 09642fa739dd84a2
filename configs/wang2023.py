"""TRADES on generated images: Wang et al., "Better Diffusion Models Further Improve Adversarial Training" (2023).

Published: 91.12% clean and 63.35% under AutoAttack at 8/255 with a million images (as Cui et al.'s IKL-AT quotes it;
Wang2023Better in RobustBench has 20 million). We have not run it at full length. Download cifar10/1m.npz from the
Hugging Face data set P2333/DM-Improves-AT, pass it as --config.data.extra, and end with `eval --checkpoint=best`.

Departures: the attack starts beside the image, not uniformly. The rate moves at every step, not every epoch. The
held-out images are scattered, and judged by PGD-20. Batch statistics decay by 0.9 instead of 0.99, see the clean images
twice, and are averaged with the weights, from the first step on. Biases are exempt from decay, like norms.
"""

from typing import Any

import arobust


def get_config() -> Any:
    config = arobust.recipe("cifar10")
    config.model.name = "dm_wrn_cifar"  # WRN-28-10 with SiLU
    config.data.augmentation = ("pad_crop", "flip")
    config.data.extra_fraction = 0.7
    config.data.validation_examples = 1024
    config.train.method = "trades"
    config.train.trades_beta = 5.0
    config.train.label_smoothing = 0.1
    config.train.epochs = 400
    config.train.batch_size = 512
    config.train.average_decay = 0.995
    config.optimizer.name = "sgd"
    config.optimizer.learning_rate = 0.2
    config.optimizer.weight_decay = 5e-4
    config.optimizer.nesterov = True
    config.optimizer.decay_norms_and_biases = False
    config.optimizer.schedule = "one_cycle"
    config.optimizer.warmup_fraction = 0.025
    config.optimizer.final_learning_rate = 8e-7
    config.optimizer.momentum = 0.95
    config.optimizer.peak_momentum = 0.85
    config.attack.steps = 10
    config.attack.relative_step_size = 0.25
    config.attack.mode = "train"
    config.eval.suite = "autoattack"
    config.eval.norms = ("linf",)
    return config
