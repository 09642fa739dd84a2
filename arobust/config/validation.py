"""The checks that a config passes before any long work starts."""

import logging
from collections.abc import Callable
from typing import Any

from arobust import data
from arobust.attacks.threats import threat_model
from arobust.config.parsing import to_flat
from arobust.config.schema import Settings
from arobust.errors import UserError, unknown
from arobust.evaluation import suites

logger = logging.getLogger(__name__)

# What values must be, how to tell, and the keys that it applies to. None, where a key allows it, passes.
_RANGES: list[tuple[str, Callable[[Any], bool], str]] = [
    (
        "above 0",
        lambda value: value > 0,
        "data.train_examples data.image_size train.batch_size train.accumulation_steps train.log_every_steps "
        "train.monitor_examples train.checkpoint_every_epochs train.checkpoint_every_minutes "
        "train.keep_checkpoints optimizer.clip_norm attack.steps attack.relative_step_size eval.examples "
        "eval.batch_size data.workers",
    ),
    (
        "at least 0",
        lambda value: value >= 0,
        "train.epochs train.trades_beta train.monitor_every_epochs optimizer.learning_rate "
        "optimizer.final_learning_rate optimizer.weight_decay attack.warmup_epochs eval.store_megabytes "
        "train.profile_steps",
    ),
    (
        "at least 0 and below 1",
        lambda value: 0 <= value < 1,
        "optimizer.warmup_fraction optimizer.momentum train.average_decay",
    ),
    ("above 0 and at most 1", lambda value: 0 < value <= 1, "data.test_crop_fraction"),
    ("from 0 to 2**31 - 1", lambda value: 0 <= value < 2**31, "seed"),
    (
        "three numbers in [0, 1]",
        lambda value: len(value) == 3 and 0 <= min(value) <= max(value) <= 1,
        "data.mean",
    ),
    ("three positive numbers", lambda value: len(value) == 3 and min(value) > 0, "data.std"),
]


def check(settings: Settings) -> None:
    """All that can be told without the data, the network or the devices."""
    values = to_flat(settings)
    for wanted, holds, keys in _RANGES:
        for key in keys.split():
            if values[key] is not None and not holds(values[key]):
                raise UserError(f"{key} must be {wanted}. It is {values[key]}.")
    if settings.data.name not in data.DATASETS:
        raise unknown("data set", settings.data.name, data.DATASETS)
    for name in settings.data.augmentation:
        if name not in data.AUGMENTATIONS:
            raise unknown("augmentation", name, data.AUGMENTATIONS)
    suites.find(settings.eval.suite)
    threat_model(settings.attack.norm, settings.attack.eps, called="attack.eps")
    for norm, eps in vars(settings.eval.eps).items():
        threat_model(norm, eps, called=f"eval.eps.{norm}")


def check_training(settings: Settings, device_count: int) -> None:
    train, attack = settings.train, settings.attack
    unit = device_count * train.accumulation_steps
    if train.epochs and train.batch_size % unit:
        parts = f" and {train.accumulation_steps} accumulation steps" if train.accumulation_steps > 1 else ""
        raise UserError(
            f"train.batch_size is {train.batch_size}, which does not divide over {device_count} device(s){parts}.\n"
            f"Use a multiple of {unit}, such as {-(-train.batch_size // unit) * unit}."
        )
    reach = attack.steps * attack.relative_step_size
    has_own_step_size = (train.method, attack.norm) == ("trades", "l2")
    if train.epochs and train.method != "vanilla" and reach < 1 - 1e-9 and not has_own_step_size:
        logger.warning(
            "%d attack steps of %g x eps cover only %.0f%% of the radius, so they cannot reach it. "
            "Set attack.relative_step_size to about %.2g.",
            *(attack.steps, attack.relative_step_size, 100 * reach, 1.5 / attack.steps),
        )
