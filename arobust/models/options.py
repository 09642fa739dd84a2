"""Describes the keyword arguments that a network of the zoo takes, and checks the values that a user gives."""

from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

from arobust.errors import UserError


class Option(NamedTuple):
    """Describes one keyword argument of a network."""

    default: Any
    allowed: str  # the accepted values in words, which complete the sentence "It must be ..."
    accepts: Callable[[Any], bool]  # may be given a value of any type


def is_whole(value: object) -> bool:
    """Tells whether `value` is an integer. True and False do not count."""
    return isinstance(value, Integral) and not isinstance(value, bool)


def one_of(*choices: int | str, default: int | str) -> Option:
    """Returns an option that takes one of a few integers or words."""
    allowed = f"{', '.join(map(str, choices[:-1]))} or {choices[-1]}"
    return Option(default, allowed, lambda value: (is_whole(value) or isinstance(value, str)) and value in choices)


def multiple_of(step: int, *, default: int | None) -> Option:
    """Returns an option that takes a positive multiple of `step`. With a default of None, the network chooses."""

    def accepts(value: Any) -> bool:
        return (is_whole(value) and value > 0 and value % step == 0) or (value is None and default is None)

    return Option(default, "a positive whole number" if step == 1 else f"a positive multiple of {step}", accepts)


def switch(*, default: bool) -> Option:
    """Returns an option that is true or false."""
    return Option(default, "true or false", lambda value: isinstance(value, bool))


def factor_on(channels: int) -> Option:
    """Returns an option that multiplies a number of `channels`, and must leave it whole."""

    def accepts(value: Any) -> bool:
        is_number = isinstance(value, Real) and not isinstance(value, bool)
        return is_number and value > 0 and value * channels % 1 == 0

    return Option(1, f"a positive multiple of 1/{channels}, such as 0.5 or 2", accepts)


def spelled(value: object) -> str:
    """Returns an option's value as it is typed on the command line."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def describe(options: Mapping[str, Option]) -> list[str]:
    """Returns a line for each option, with its default and the values that it takes."""
    return [f"{key}={spelled(option.default)} ({option.allowed})" for key, option in options.items()]


def resolve(name: str, options: Mapping[str, Option], given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a value for each of the `options` of the network `name`, or raises UserError if `given` has a bad one."""
    takes = (
        f"Its options, with their defaults, are: {'; '.join(describe(options))}."
        if options
        else "It takes no options. `arobust list models` shows the networks that do."
    )
    for key, value in given.items():
        if key not in options:
            raise UserError(f"The network {name} has no option {key!r}.\n{takes}")
        if not options[key].accepts(value):
            raise UserError(f"The option {key} of {name} must be {options[key].allowed}, not {value!r}.\n{takes}")
    return {key: given.get(key, option.default) for key, option in options.items()}
