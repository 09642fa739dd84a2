"""The ranges that `schema` attaches to config keys. Each takes a key and its value, and raises if it is outside."""

from collections.abc import Callable
from typing import Any

from arobust import data
from arobust.errors import UserError, unknown

Range = Callable[[str, Any], None]


def _range(wanted: str, holds: Callable[[Any], bool]) -> Range:
    def check(key: str, value: Any) -> None:
        if not holds(value):
            raise UserError(f"{key} must be {wanted}. It is {value}.")

    return check


ABOVE_0 = _range("above 0", lambda value: value > 0)
AT_LEAST_0 = _range("at least 0", lambda value: value >= 0)
FROM_0_BELOW_1 = _range("at least 0 and below 1", lambda value: 0 <= value < 1)
ABOVE_0_UP_TO_1 = _range("above 0 and at most 1", lambda value: 0 < value <= 1)
EACH_BETWEEN_0_AND_1 = _range("shares of the run, each between 0 and 1", lambda shares: all(0 < x < 1 for x in shares))
SEED = _range("from 0 to 2**31 - 1", lambda value: 0 <= value < 2**31)
THREE_IN_0_TO_1 = _range("three numbers in [0, 1]", lambda rgb: len(rgb) == 3 and 0 <= min(rgb) <= max(rgb) <= 1)
THREE_ABOVE_0 = _range("three positive numbers", lambda rgb: len(rgb) == 3 and min(rgb) > 0)


def dataset_name(key: str, name: str) -> None:
    data.check_name(name)


def augmentation_names(key: str, names: tuple[str, ...]) -> None:
    for name in names:
        if name not in data.AUGMENTATIONS:
            raise unknown("augmentation", name, data.AUGMENTATIONS)
