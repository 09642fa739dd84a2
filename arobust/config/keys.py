"""Views of the schema by dotted key, such as "attack.eps"."""

import dataclasses
import typing
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, NamedTuple

from arobust.config.schema import MAY_CHANGE, NO_KEY, Range, Settings


class Key(NamedTuple):
    """What the schema says about one config key."""

    type: Any
    ranges: list[Range]
    may_change: bool


def _keys(section: Any, prefix: str = "", section_may_change: bool = False) -> Iterator[tuple[str, Key]]:
    for field in dataclasses.fields(section):
        hint: Any = field.type
        kind, *marks = typing.get_args(hint) if typing.get_origin(hint) is Annotated else [hint]
        may_change = section_may_change or MAY_CHANGE in marks
        if dataclasses.is_dataclass(kind):
            yield from _keys(kind, f"{prefix}{field.name}.", may_change)
        elif NO_KEY not in marks:
            yield prefix + field.name, Key(kind, [mark for mark in marks if isinstance(mark, Range)], may_change)


KEYS = dict(_keys(Settings))
# The keys whose value is a table of options. Each option can be set like a key, as in "model.options.depth".
OPTION_TABLES = tuple(name for name, key in KEYS.items() if typing.get_origin(key.type) is dict)


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns the leaves of nested dictionaries, by dotted key. A table of options counts as one leaf."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        is_section = isinstance(value, Mapping) and prefix + name not in KEYS
        flat |= flatten(value, f"{prefix}{name}.") if is_section else {prefix + name: value}
    return flat


def nested(settings: Settings) -> dict[str, Any]:
    """Returns the value of every key, with a dictionary for each section."""
    return {name: value for name, value in dataclasses.asdict(settings).items() if name in KEYS or type(value) is dict}


def values(settings: Settings) -> dict[str, Any]:
    """Returns the value of every key."""
    return flatten(nested(settings))


def without_defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the values that differ from the schema's, which stay the same when a release adds a key."""
    defaults = values(Settings())
    return {key: value for key, value in given.items() if value != defaults[key]}


def with_options(settings: Settings) -> dict[str, Any]:
    """Returns the value of every key, with each option that is set as a key of its own."""
    found = values(settings)
    options = {f"{table}.{name}": value for table in OPTION_TABLES for name, value in found.pop(table).items()}
    return found | options


def spelled(value: Any) -> str:
    """Returns a value as it could be typed, and never the same text for two numbers."""
    if isinstance(value, tuple):
        return ",".join(map(spelled, value))
    if isinstance(value, float):
        levels, short = round(value * 255, 1), f"{value:g}"
        return short if float(short) == value else f"{levels:g}/255" if levels / 255 == value else repr(value)
    return str(value).lower() if isinstance(value, bool | None) else str(value)


def fixed_values(settings: Settings) -> dict[str, Any]:
    """Returns the values that affect the trained weights, which must stay the same when a run resumes."""
    return {key: value for key, value in values(settings).items() if not KEYS[key].may_change}


def training_values(settings: Settings) -> dict[str, Any]:
    """Returns the fixed values but for the seed. Runs that agree in these are repetitions of one experiment."""
    return {key: value for key, value in fixed_values(settings).items() if key != "seed"}
