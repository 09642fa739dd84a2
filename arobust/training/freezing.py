"""Works out which weights `train.freeze` leaves alone, and holds their layers' running statistics still."""

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

from flax import nnx

from arobust.adapters import modules
from arobust.errors import UserError

_PATHS_LISTED = 12


def frozen_names(model: nnx.Module, patterns: Sequence[str]) -> frozenset[str]:
    """Returns the paths that match a pattern, and those of the buffers in layers whose parameters all match."""
    if not patterns:
        return frozenset()
    params, every = modules.get_weights(model, nnx.Param).keys(), modules.get_weights(model).keys()
    frozen = set()
    for pattern in patterns:
        if not (matches := {name for name in every if fnmatchcase(name, pattern)}):
            raise UserError(
                f"train.freeze has {pattern!r}, which matches no parameter's whole path.\n"
                f"The network's parts are: {_parts(params)}."
            )
        frozen |= matches
    if params <= frozen:
        raise UserError(f"train.freeze leaves nothing to train.\nThe network's parts are: {_parts(params)}.")
    whole_layers = set(map(_layer, params)) - set(map(_layer, params - frozen))
    return frozenset(frozen | {name for name in every if _layer(name) in whole_layers})


def use_running_statistics(model: nnx.Module, frozen: Collection[str]) -> None:
    """Has each batch norm whose statistics are frozen normalise by them, as it will when it is evaluated."""
    layers = {_layer(name) for name in modules.get_weights(model, nnx.BatchStat) if name in frozen}
    for path, module in nnx.iter_modules(model) if layers else ():
        if hasattr(module, "use_running_average") and ".".join(map(str, path)) in layers:
            module.use_running_average = True


def _layer(name: str) -> str:
    return name.rpartition(".")[0]


def _parts(names: Collection[str]) -> str:
    """Returns patterns that divide up the network, as finely as a short list allows."""
    parts: list[str] = []
    for depth in range(1, max(name.count(".") for name in names) + 2):
        finer = {".".join(name.split(".")[:depth]) + ".*" * (name.count(".") >= depth): None for name in names}
        if len(finer) > _PATHS_LISTED and len(parts) > 1:
            break
        parts = list(finer)
    return ", ".join(parts[:_PATHS_LISTED]) + ", ..." * (len(parts) > _PATHS_LISTED)
