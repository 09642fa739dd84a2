"""Adversarial training and robustness evaluation of image classifiers, in JAX and Flax."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from arobust import attacks as attacks
    from arobust.adapters.to_torch import to_torch as to_torch
    from arobust.config.config_files import get_config as get_config
    from arobust.config.config_files import list_configs as list_configs
    from arobust.config.recipes import recipe as recipe
    from arobust.errors import UserError as UserError
    from arobust.evaluation.results import Evaluation as Evaluation
    from arobust.models.zoo import create_model as create_model
    from arobust.models.zoo import list_models as list_models
    from arobust.training.objectives.base import Objective as Objective
    from arobust.weights.loading import load_weights as load_weights
    from arobust.weights.networks import load_model as load_model
    from arobust.workflows.evaluate_arrays import evaluate as evaluate
    from arobust.workflows.load_data import load_data as load_data
    from arobust.workflows.reporting import write_report as write_report
    from arobust.workflows.training import train as train

__version__ = "0.2.0"

# Imported on first use, so that attacking a model needs none of the data, config or checkpoint libraries.
_HOMES = {
    "Evaluation": "evaluation.results",
    "Objective": "training.objectives.base",
    "UserError": "errors",
    "create_model": "models.zoo",
    "evaluate": "workflows.evaluate_arrays",
    "get_config": "config.config_files",
    "list_configs": "config.config_files",
    "list_models": "models.zoo",
    "load_data": "workflows.load_data",
    "load_model": "weights.networks",
    "load_weights": "weights.loading",
    "recipe": "config.recipes",
    "to_torch": "adapters.to_torch",
    "train": "workflows.training",
    "write_report": "workflows.reporting",
}
if not TYPE_CHECKING:  # Type checkers cannot evaluate this, and take the public names from the imports above.
    __all__ = sorted(["attacks", *_HOMES])


def __getattr__(name: str) -> Any:
    if name == "attacks":
        return importlib.import_module("arobust.attacks")
    if name in _HOMES:
        return getattr(importlib.import_module(f"arobust.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'arobust' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), "attacks", *_HOMES})
