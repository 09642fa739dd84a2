"""Converts between what users write, in a config file or on the command line, and typed `Settings`."""

import ast
import dataclasses
import json
import math
import numbers
import os
import re
import types
import typing
from collections.abc import Mapping
from fractions import Fraction
from typing import Any, Literal

import numpy as np
from ml_collections import ConfigDict

from arobust.config.keys import KEYS, OPTION_TABLES, flatten, nested, values
from arobust.config.schema import Name, Names, Settings
from arobust.errors import UserError, unknown
from arobust.runtime.user_code import is_import_path

_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
# An item of a list such as a,b or ['a', 'b']. Brackets within it stay, as in the pattern blocks.[01].*
_ITEM = re.compile(r"""(?:\[!\w+\]|[^\s,'"()\[\]])(?:\[[^\s,\]]+\]|[^\s,'"()\[\]])*""")
_WANTED = {str: "text", bool: "true or false", int: "a whole number", float: "a number, such as 0.5 or 8/255"}


class _Section(ConfigDict):
    """A ConfigDict that knows which keys were assigned, since a value alone cannot show that the user meant it."""

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        self.__dict__.setdefault("_assigned", set()).add(key)


def assigned_keys(config: ConfigDict | Mapping[str, Any], prefix: str = "") -> set[str]:
    """Returns the keys that were set in a config since `to_config` made it, or all that any other config has."""
    found = set()
    for name, value in config.items():
        if isinstance(value, ConfigDict | Mapping) and prefix + name not in KEYS:
            found |= assigned_keys(value, f"{prefix}{name}.")
        elif not isinstance(config, _Section) or name in vars(config).get("_assigned", ()):
            found.add(prefix + name)
    return found


def to_settings(config: ConfigDict | Mapping[str, Any]) -> Settings:
    """Parses a config, whose keys may be nested or dotted. Missing keys take their defaults."""
    return override(Settings(), flatten(config.to_dict() if isinstance(config, ConfigDict) else config))


def to_config(settings: Settings) -> ConfigDict:
    """Returns the locked ConfigDict that users see and edit."""

    def section(tree: dict[str, Any], prefix: str) -> ConfigDict:
        # Not type-safe, so that users may assign "8/255" or "linf,l2". `to_settings` checks the types.
        made = _Section(type_safe=False)
        for name, value in tree.items():
            made[name] = section(value, f"{prefix}{name}.") if isinstance(value, dict) else value
        made.__dict__["_assigned"] = {name for name in tree if prefix + name in settings.chosen}
        return made

    config = section(nested(settings), "").lock()
    for table in OPTION_TABLES:
        config[table].unlock()
    return config


def override(settings: Settings, overrides: Mapping[str, Any]) -> Settings:
    """Returns `settings` with these values, by dotted key. Each is converted to its key's type."""
    for key, value in overrides.items():
        table, _, option = key.rpartition(".")
        if table in OPTION_TABLES:
            key, value = table, values(settings)[table] | {option: value}
        if key not in KEYS:
            siblings = [name for name in KEYS if name.split(".")[0] == key.split(".")[0]]
            listing = f"That section has: {', '.join(siblings)}." if siblings else "See docs/configuration.md."
            raise unknown("config key", key, KEYS, listing=listing)
        settings = _replace(settings, key, _convert(value, KEYS[key].type, key))
    return settings


def choose(settings: Settings, overrides: Mapping[str, Any]) -> Settings:
    """Does what `override` does, for values that the user has given."""
    return dataclasses.replace(override(settings, overrides), chosen=settings.chosen | set(overrides))


def to_text(settings: Settings) -> str:
    """Returns the settings in a form that another process can give to `from_text`."""
    return json.dumps([values(settings), sorted(settings.chosen), settings.is_from_format_1])


def from_text(text: str) -> Settings:
    given, chosen, is_from_format_1 = json.loads(text)
    return dataclasses.replace(to_settings(given), chosen=frozenset(chosen), is_from_format_1=is_from_format_1)


def from_flags(overrides: Mapping[str, str]) -> dict[str, Any]:
    """Returns the overrides with each option's value parsed as a literal, since it has no declared type."""
    return {key: _literal(text) if key.rpartition(".")[0] in OPTION_TABLES else text for key, text in overrides.items()}


def _literal(text: str) -> Any:
    """Reads 3, 0.5, 8/255, true, None or 1,2,3. Anything else is text, as is whatever stands in quotes."""
    try:
        return ast.literal_eval(text.capitalize() if text.lower() in ("true", "false") else text)
    except (ValueError, SyntaxError):
        return text if math.isnan(number(text)) else number(text)


def _option(value: Any, key: str) -> Any:
    """Returns an option as config.json gives it back, so that it is the same when a run resumes."""
    if isinstance(value, list | tuple):
        return tuple(_option(item, key) for item in value)
    value = value.item() if isinstance(value, np.generic) else value
    if not isinstance(value, str | int | float | None) or (isinstance(value, float) and not math.isfinite(value)):
        raise UserError(f"{key} must be a number, text, true, false, None or a list of those. It is {value!r}.")
    return value


def _replace(section: Any, key: str, value: Any) -> Any:
    name, _, rest = key.partition(".")
    return dataclasses.replace(section, **{name: _replace(getattr(section, name), rest, value) if rest else value})


def _convert(value: Any, kind: Any, key: str) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return None if str(value).lower() in ("none", "all", "auto") else _convert(value, arguments[0], key)
    if origin is dict:
        if not isinstance(value, Mapping):
            raise UserError(f"{key} is a table of options. Set them one by one, as in {key}.NAME=VALUE.")
        return {name: _option(item, f"{key}.{name}") for name, item in sorted(value.items())}
    if origin is tuple:
        items = _ITEM.findall(value) if isinstance(value, str) else value
        items = items if isinstance(items, list | tuple) else [items]
        return tuple(_convert(item, arguments[0], key) for item in items)
    if origin is Literal:
        if str(value).lower() not in arguments:
            raise unknown(key, value, arguments)
        return str(value).lower()
    if kind is Names:
        if not (names := _convert(value, tuple[Name, ...], key)):
            raise UserError(f"{key} is empty. Name a suite, such as fast, or for no attack leave eval.norms empty.")
        return ",".join(dict.fromkeys(names))
    if kind is Name:
        name = _convert(str(value) if isinstance(value, numbers.Integral) else value, str, key).strip()
        return name if is_import_path(name) else name.lower()
    if kind is str and (value is None or isinstance(value, str | os.PathLike)):
        return "" if value is None else os.fspath(value)
    if kind is bool and str(value).lower() in _BOOLEANS:
        return _BOOLEANS[str(value).lower()]
    found = number(value)
    if kind is float and math.isfinite(found):
        return found
    if kind is int and found.is_integer():
        return int(found)
    raise UserError(f"{key} must be {_WANTED[kind]}. It is {value!r}.")


def number(value: Any) -> float:
    """Reads a number or a fraction such as "8/255". Returns NaN for anything else."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        return float(value)
    try:
        numerator, slash, denominator = str(value).partition("/")
        return float(Fraction(numerator) / Fraction(denominator if slash else 1))
    except (ValueError, ZeroDivisionError, OverflowError):
        return math.nan
