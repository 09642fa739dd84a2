"""The checks that settings pass before any long work starts."""

from collections.abc import Iterable

from arobust import data
from arobust.attacks.threats import THREATS, threat_model
from arobust.config import keys
from arobust.config.schema import Settings
from arobust.errors import UserError
from arobust.runtime import urls


def check_ranges(settings: Settings) -> None:
    """Raises for a value outside the range that the schema gives its key, an unknown name or an impossible radius."""
    values = keys.values(settings)
    for key in ("data.dir", "data.extra", "data.test_list", "eval.corruptions_dir"):
        urls.refuse_url(key, values[key])
    urls.refuse_url("model.weights", settings.model.weights.removeprefix("gs://").removeprefix("hf://"))
    data.check_name(settings.data.name)
    data.check_augmentations(settings.data.augmentation)
    for key, value in values.items():
        for wanted, holds in keys.KEYS[key].ranges:
            if value is not None and not holds(value):
                raise UserError(f"{key} must be {wanted}. It is {value}.")
    if settings.data.extra and settings.train.epochs and not settings.extra_per_batch:
        raise UserError("data.extra is set, but no image of it would be used. Set data.extra_fraction, such as to 0.7.")
    threat_model(settings.attack.norm, settings.attack.eps, called="attack.eps")
    for norm, eps in vars(settings.eval.eps).items():
        threat_model(norm, eps, called=f"eval.eps.{norm}", among=THREATS)


def check_overrides(overridden: Iterable[str], allowed: tuple[str, ...]) -> None:
    """Raises unless each overridden key is one of `allowed`, where "eval." stands for that whole section."""
    for key in overridden:
        if not key.startswith(allowed):
            listed = ", ".join(name + "*" * name.endswith(".") for name in allowed)
            raise UserError(f"{key} is fixed for a saved run. This command takes only {listed}.")


def check_batch(settings: Settings, device_count: int) -> None:
    """Raises if the training batch does not divide over the devices and accumulation steps."""
    train = settings.train
    unit = device_count * train.accumulation_steps
    if train.epochs and train.batch_size % unit:
        parts = f" and {train.accumulation_steps} accumulation steps" if train.accumulation_steps > 1 else ""
        raise UserError(
            f"train.batch_size is {train.batch_size}, which does not divide over {device_count} device(s){parts}.\n"
            f"Use a multiple of {unit}, such as {-(-train.batch_size // unit) * unit}."
        )
