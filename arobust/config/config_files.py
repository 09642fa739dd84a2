"""Finds and runs config files, the shipped ones and the user's own."""

import dataclasses
import inspect
import re
import runpy
import traceback
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from arobust.config import parsing, recipes
from arobust.config.schema import Settings
from arobust.errors import UserError, unknown

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the checkout's configs/ inside the package.
_SHIPPED = _PACKAGE / "_configs" if (_PACKAGE / "_configs").is_dir() else _PACKAGE.parent / "configs"


def list_configs() -> tuple[str, ...]:
    """Lists the configs that ship with arobust.

    Returns:
        Their names in alphabetical order, as `get_config` and `--config` take them.

    Example:
        >>> "cifar10_pvtv2" in list_configs()
        True
    """
    return tuple(sorted(path.stem for path in _SHIPPED.glob("*.py")))


def get_config(name: str) -> ConfigDict:
    """Loads a config.

    Args:
        name: A shipped config's name or the path of a config file, with any variations after a colon.

    Returns:
        A locked ConfigDict with every key of docs/configuration.md, ready to edit and pass to `train`.

    Example:
        >>> get_config("cifar10_pvtv2:trades+nodecay").train.method
        'trades'
    """
    return parsing.to_config(load_settings(name))


def load_settings(name: str) -> Settings:
    """Runs the config file that `name` stands for, and parses its config with any variations applied."""
    path, variations = _locate(str(name))
    try:
        function = runpy.run_path(str(path)).get("get_config")
        if not callable(function):
            raise UserError(f"{path} defines no get_config(). Start from a copy of configs/quickstart.py.")
        # As in ml_collections, a function that takes an argument reads the text after the colon itself.
        if (parameter := next(iter(inspect.signature(function).parameters.values()), None)) is None:
            config = function()
        else:
            config = function(variations) if variations or parameter.default is parameter.empty else function()
            variations = ""
    except UserError:
        raise
    except Exception as error:
        raise UserError(_describe_failure(path, error)) from error
    if not isinstance(config, ConfigDict | dict):
        raise UserError(f"get_config() in {path} must return the config. It returned {config!r}.")
    settings, changes = recipes.read(config), _changes(variations)
    if path.resolve().parent == _SHIPPED:
        settings = dataclasses.replace(settings, chosen=frozenset())
    if "random_resized_crop" in set(changes.get("data.augmentation", ())) - set(settings.data.augmentation):
        raise UserError(
            "The variation 'autoaugment' is for the 224 px recipes. The CIFAR ones already use AutoAugment."
        )
    return recipes.at_training_radii(parsing.override(settings, changes))


def name_parts(name: str) -> list[str]:
    """Returns the config file's stem and then its variations, as words that can go into a folder's name."""
    path, variations = _locate(name)
    return [path.stem, *re.findall(r"[\w.=]+", variations)]


def after_colon(name: str) -> str:
    """Returns the variations, or the config's own argument, as they were typed."""
    return _locate(name)[1]


def _locate(name: str) -> tuple[Path, str]:
    """Splits "name:variations" into the config file and the text after the colon."""
    stem, colon, variations = name.rpartition(":")
    if not colon or Path(name).is_file():
        stem, variations = name, ""
    path = Path(stem).expanduser()
    if path.is_file():
        return path, variations
    if stem.removesuffix(".py") in list_configs():
        return _SHIPPED / f"{path.stem}.py", variations
    if path.suffix == ".py" and path.stem in list_configs():
        raise UserError(f"There is no config file {path}. For the shipped one, use --config={path.stem}.")
    listing = f"There is no file {path} either. `arobust list configs` shows the shipped ones."
    raise unknown("config", path.stem, list_configs(), listing=listing)


def _changes(variations: str) -> dict[str, Any]:
    """Returns the values that variations such as "trades+nodecay" set, by dotted key."""
    changes: dict[str, Any] = {}
    for name in re.findall(r"[^+,\s]+", variations):
        if name not in recipes.VARIATIONS:
            raise unknown("variation", name, recipes.VARIATIONS)
        for key, value in recipes.VARIATIONS[name].items():
            if changes.setdefault(key, value) != value:
                raise UserError(f"The variations {variations!r} disagree about {key}. Keep one of them.")
    return changes


def _describe_failure(path: Path, error: Exception) -> str:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
    place = f", line {lines[-1]}" if lines else ""
    return f"The config {path} failed{place}: {type(error).__name__}: {error}"
