"""Adversarial training and robustness evaluation of image classifiers, in JAX and Flax."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from arobust import attacks
    from arobust.config.config_files import get_config, list_configs
    from arobust.config.recipes import recipe
    from arobust.errors import UserError
    from arobust.evaluation.results import Evaluation
    from arobust.models.zoo import create_model, list_models
    from arobust.training.objectives.base import Objective
    from arobust.weights.loading import load_weights
    from arobust.weights.networks import load_model
    from arobust.workflows.evaluate_arrays import evaluate
    from arobust.workflows.load_data import load_data
    from arobust.workflows.reporting import write_report
    from arobust.workflows.training import train

__version__ = "0.2.0"

__all__ = [
    "Evaluation",
    "Objective",
    "UserError",
    "attacks",
    "create_model",
    "evaluate",
    "get_config",
    "list_configs",
    "list_models",
    "load_data",
    "load_model",
    "load_weights",
    "recipe",
    "train",
    "write_report",
]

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
    "train": "workflows.training",
    "write_report": "workflows.reporting",
}


def __getattr__(name: str) -> Any:
    if name == "attacks":
        return importlib.import_module("arobust.attacks")
    if name in _HOMES:
        return getattr(importlib.import_module(f"arobust.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'arobust' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
