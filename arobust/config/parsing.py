"""From what users write, in a config file or on the command line, to typed settings."""

import dataclasses
import math
import numbers
import os
import re
import types
import typing
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import Any, Literal

from arobust.config.schema import Settings
from arobust.errors import UserError, unknown

_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The leaves of nested dictionaries, by dotted key."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        flat |= flatten(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {prefix + name: value}
    return flat


def to_flat(settings: Settings) -> dict[str, Any]:
    return flatten(dataclasses.asdict(settings))


def from_flat(values: Mapping[str, Any]) -> Settings:
    """Settings from values by dotted key. Missing keys take their defaults; unknown ones are refused."""
    known = list(_keys(Settings, ""))
    for key in values:
        if key not in known:
            siblings = [name for name in known if name.split(".")[0] == key.split(".")[0]]
            listing = f"That section has: {', '.join(siblings)}." if siblings else "See docs/configuration.md."
            raise unknown("config key", key, known, listing=listing)
    return _build(Settings, values, "")


def _keys(section: Any, prefix: str) -> Iterator[str]:
    for name, kind in typing.get_type_hints(section).items():
        yield from _keys(kind, f"{prefix}{name}.") if dataclasses.is_dataclass(kind) else [prefix + name]


def _build(section: Any, values: Mapping[str, Any], prefix: str) -> Any:
    fields = {}
    for name, kind in typing.get_type_hints(section).items():
        if dataclasses.is_dataclass(kind):
            fields[name] = _build(kind, values, f"{prefix}{name}.")
        elif prefix + name in values:
            fields[name] = _convert(values[prefix + name], kind, prefix + name)
    return section(**fields)


def _convert(value: Any, kind: Any, key: str) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return None if str(value).lower() in ("none", "all", "auto") else _convert(value, arguments[0], key)
    if origin is tuple:
        items = re.findall(r"[^\s,'\"()\[\]]+", value) if isinstance(value, str) else value
        items = items if isinstance(items, list | tuple) else [items]
        return tuple(_convert(item, arguments[0], key) for item in items)
    if origin is Literal:
        if str(value).lower() not in arguments:
            raise unknown(key, value, arguments)
        return str(value).lower()
    if kind is str and (value is None or isinstance(value, str | os.PathLike)):
        return "" if value is None else os.fspath(value)
    if kind is bool and str(value).lower() in _BOOLEANS:
        return _BOOLEANS[str(value).lower()]
    number = _number(value)
    if kind is float and math.isfinite(number):
        return number
    if kind is int and number.is_integer():
        return int(number)
    wanted = {
        str: "text",
        bool: "true or false",
        int: "a whole number",
        float: "a number, such as 0.5 or 8/255",
    }
    raise UserError(f"{key} must be {wanted[kind]}. It is {value!r}.")


def _number(value: Any) -> float:
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        return float(value)
    try:
        numerator, slash, denominator = str(value).partition("/")
        return float(Fraction(numerator) / Fraction(denominator if slash else 1))
    except (ValueError, ZeroDivisionError, OverflowError):
        return math.nan
