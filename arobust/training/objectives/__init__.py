"""The training objectives, a file each, and the table that gives them their names in `train.method`.

To add one, subclass `base.Objective` in a new file (`mart.py` is a short example), and add its name to `OBJECTIVES`
and to `VARIATIONS` in `config/recipes.py`.
"""

import inspect
from collections.abc import Callable
from typing import Any

from arobust.config.schema import TrainSettings
from arobust.errors import UserError, unknown
from arobust.runtime import user_code
from arobust.training.objectives.base import Objective
from arobust.training.objectives.eat import ExtremeNorms
from arobust.training.objectives.mart import Mart
from arobust.training.objectives.pgd import PgdTraining
from arobust.training.objectives.ramp import Ramp
from arobust.training.objectives.trades import Trades
from arobust.training.objectives.vanilla import Vanilla
from arobust.training.objectives.worst_norm import WorstNorm

OBJECTIVES: dict[str, type[Objective]] = {
    "vanilla": Vanilla,
    "pgd": PgdTraining,
    "trades": Trades,
    "mart": Mart,
    "max": WorstNorm,
    "eat": ExtremeNorms,
    "ramp": Ramp,
}


def check_name(method: str) -> None:
    """Raises unless `method` is in the table or has the form of a user's own. It imports nothing."""
    if method not in OBJECTIVES and not user_code.is_import_path(method):
        listing = f"Choose from: {', '.join(OBJECTIVES)}, or your own as package.module:Class."
        raise unknown("train.method", method, OBJECTIVES, listing=listing)


def find(method: str) -> Callable[..., Objective]:
    """Returns what makes the objective that `train.method` names, which is usually its class."""
    check_name(method)
    found = OBJECTIVES.get(method) or user_code.import_named(method, "objective")
    return (lambda: found) if isinstance(found, Objective) else found


def build(train: TrainSettings, image_size: int) -> Objective:
    """Returns the objective of these settings, made with `train.options`."""
    make = find(train.method)
    offered = {"trades_beta": train.trades_beta, "image_size": image_size}
    objective = make(**_arguments(make, train, offered)) if callable(make) else None
    if not isinstance(objective, Objective):
        raise UserError(f"{train.method} must be a subclass of arobust.Objective. See docs/training.md for an example.")
    return objective


def _arguments(make: Callable[..., Objective], train: TrainSettings, offered: dict[str, Any]) -> dict[str, Any]:
    """Returns `train.options`, and those of the `offered` values that `make` asks for."""
    signature = inspect.signature(make)
    given = {name: value for name, value in offered.items() if name in signature.parameters} | train.options
    for name in offered.keys() & train.options.keys():
        raise UserError(f"train.options.{name} cannot be set, since arobust passes `{name}` by itself.")
    try:
        signature.bind(**given)
    except TypeError as error:
        options = ", ".join(name for name in signature.parameters if name not in offered) or "none"
        raise UserError(
            f"train.options do not fit the objective {train.method}: {error}.\n"
            f"Its options are the arguments of its constructor: {options}."
        ) from error
    return given
