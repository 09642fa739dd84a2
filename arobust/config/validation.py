"""The checks that settings pass before any long work starts."""

import logging
from collections.abc import Iterable

from arobust.config import keys
from arobust.config.schema import Settings
from arobust.errors import UserError

logger = logging.getLogger(__name__)


def check_ranges(settings: Settings) -> None:
    """Raises if a value is outside the range that the schema gives its key."""
    for key, value in keys.values(settings).items():
        for check in keys.KEYS[key].ranges if value is not None else ():
            check(key, value)
    settings.attack.check()
    settings.eval.eps.check()


def check_overrides(overridden: Iterable[str], allowed: tuple[str, ...]) -> None:
    """Raises unless each overridden key is one of `allowed`, where "eval." stands for that whole section."""
    for key in overridden:
        if not key.startswith(allowed):
            listed = " and ".join(name + "*" * name.endswith(".") for name in allowed)
            raise UserError(f"{key} is fixed for a saved run. This command takes only {listed}.")


def check_training(settings: Settings, device_count: int) -> None:
    """Raises if the batch does not divide over the devices, and warns if the attack cannot reach its radius."""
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
