"""Works out the settings that follow from others, once all overrides are in."""

from collections.abc import Collection
from typing import Any

from arobust.config import parsing, recipes
from arobust.config.schema import Settings
from arobust.errors import UserError
from arobust.models import baselines
from arobust.runtime import user_code


def completed(settings: Settings, flags: Collection[str] = ()) -> Settings:
    """Returns the settings with the values that follow from others. `flags` are the keys on the command line."""
    name, done = settings.model.name, recipes.at_training_radii(_with_baseline(settings))
    if "model.name" in flags and done.model.name != name:
        raise UserError(f"{settings.model.weights} is a {done.model.name}, not a {name}. Leave model.name out.")
    return done


def _with_baseline(settings: Settings) -> Settings:
    """Gives an entry of RobustBench its own network, and has it evaluated at its leaderboard's radius."""
    if not (baseline := baselines.find(settings.model.weights, settings.data.name)):
        return settings
    values: dict[str, Any] = {}
    if not user_code.is_import_path(settings.model.name):
        own = settings.model.options if settings.model.name in ("", baseline.model) else {}
        values = {"model.name": baseline.model, "model.options": baseline.options | own}
    if baseline.eps and not settings.train.epochs and (key := f"eval.eps.{baseline.norm}") not in settings.chosen:
        values[key] = baseline.eps
    return parsing.override(settings, values)


def evaluated_baseline(settings: Settings) -> baselines.Baseline | None:
    """Returns the entry of RobustBench whose published figures a run should reproduce, if there is one."""
    found, data = baselines.find(settings.model.weights, settings.data.name), settings.data
    return found if found and found.dataset == data.name and not (settings.train.epochs or data.test_list) else None
