"""Trains the small `metaformer` whose token mixer `sweep --study=mixers` varies. It is not in the paper."""

from typing import Any

import arobust


def get_config() -> Any:
    config = arobust.get_config("cifar10_fast")
    config.model.name = "metaformer"
    config.train.epochs = 3
    config.train.batch_size = 64  # So short a run gains more from many steps than from exact gradients.
    config.train.monitor_every_epochs = 1
    config.optimizer.learning_rate = 5e-3
    config.attack.relative_step_size = 1.25
    config.attack.warmup_epochs = 0.5
    config.eval.suite = "paper_pgd,fast"
    config.eval.norms = ("linf", "l2", "l1")
    return config
