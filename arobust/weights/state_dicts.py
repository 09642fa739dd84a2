"""Finds a network's tensors in a PyTorch checkpoint, under the keys and prefixes that training code wraps them in."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from arobust.adapters.tensors import to_numpy
from arobust.data.split import some_of
from arobust.errors import UserError
from arobust.runtime import failures

# The keys that a state dict is usually stored under, in order of preference. timm takes averaged weights first, which
# RobustBench does not, and that takes "last" over "best".
_AVERAGED, _PLAIN = ("state_dict_ema", "model_ema"), ("last", "state_dict", "model_state_dict", "model", "net")
_DEEPEST_NESTING = 3
# These wrappers are of torch.compile, Lightning, FSDP and activation checkpointing, and may stand around any layer.
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_forward_module|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
# DataParallel and MadryLab's classes add the words, and nn.Sequential adds the numbers.
_PREFIXES = re.compile(r"^((module|model|base_model|attacker|\d+)\.)+")
# Layers that RobustBench's networks never run, a loss's class weights, and what AveragedModel and thop count.
_UNUSED = re.compile(
    r"(sub_block1|model_preact_hl1|criterion|loss|loss_fn|loss_module)\.|(.*\.)?(n_averaged|total_ops|total_params)$"
)
_NORMALISER = re.compile(r"^(normali[sz]\w*\.)?(new_)?(?=(mean|std|mu|sigma)$)")
_NORMALISATION_BUFFERS = (("mu", "sigma"), ("mean", "std"))

Tensors = dict[str, np.ndarray]
StateDicts = dict[tuple[Any, ...], Mapping[str, Any]]  # by the keys that lead to each


class Normalisation(NamedTuple):
    """Holds the mean and deviation of each colour channel."""

    mean: list[float]
    std: list[float]


def find(checkpoint: object, source: object, choice: str = "", *, averaged: bool = True) -> tuple[Tensors, list[str]]:
    """Returns a state dict in `checkpoint` as arrays, with a note on the choice if it holds several.

    `choice` names one by its keys, joined by dots, or a part of one by a prefix. Without that, any `averaged`
    weights come first.
    """
    found = dict(_state_dicts(checkpoint, ()))
    if not found:
        held = (
            f"the keys {some_of(list(checkpoint)) or '(none)'}"
            if isinstance(checkpoint, Mapping)
            else f"a {type(checkpoint).__name__}"
        )
        raise UserError(f"There is no state dict in {source}, only {held}.\nUse what model.state_dict() returns.")
    found = _narrowed(found, choice, source) if choice else found
    known = (*_AVERAGED, *_PLAIN) if averaged else _PLAIN
    ranks = {keys: [known.index(key) if key in known else len(known) for key in keys] for keys in found}
    chosen, *others = sorted(found, key=ranks.__getitem__)
    if others and len(known) in ranks[chosen][len(choice.split(".")) if choice else 0 :]:
        raise UserError(
            f"There are several networks in {source}: {_choices(found)}.\n"
            f"Name the one that you mean after the file and a colon, as in weights.pt:{_choices([chosen])}."
        )
    # Numbers and text without a layer's name stand beside the weights, as an epoch does.
    is_weight = {name: hasattr(value, "shape") or "." in str(name) for name, value in found[chosen].items()}
    kept = (name for name in found[chosen] if is_weight[name] and not str(name).endswith("_extra_state"))
    tensors = {name: _to_array(found[chosen][name], name, source) for name in kept}
    note = f"The checkpoint holds several networks: {_choices([chosen])} is used, and not {_choices(others)}."
    return tensors, [note] * bool(others)


def unwrap(tensors: Mapping[str, np.ndarray], source: object) -> tuple[Tensors, Normalisation | None]:
    """Removes the names' prefixes and what is no weight, and takes out the input's normalisation, if any."""
    bare: Tensors = {}
    for stored_name, tensor in tensors.items():
        if (name := _bare(stored_name)) in bare and not np.array_equal(bare[name], tensor):
            raise UserError(
                f"{source} holds more than one network, or a plain nn.Sequential, which no network here is: it has "
                f"{some_of([other for other in tensors if _bare(other) == name])}.\n"
                "Save one by itself, or evaluate the whole PyTorch module: arobust.evaluate(torch_module, ...)."
            )
        if not _UNUSED.match(name):
            bare[name] = tensor
    for layer in [name.removesuffix("_mask") for name in bare if name.endswith("_mask")]:
        if f"{layer}_orig" in bare:  # as torch.nn.utils.prune leaves a weight
            bare[layer] = bare.pop(f"{layer}_orig") * bare.pop(f"{layer}_mask")
    # Every network has several layers, so a first name that all of them share is a wrapper's, as in Lightning.
    layers = [name for name in bare if "." in name]
    if len({name.partition(".")[0] for name in layers}) == 1 and len({name.split(".")[1] for name in layers}) > 2:
        inner = {name.split(".", 1)[-1]: tensor for name, tensor in bare.items()}
        if len(inner) == len(bare):
            return unwrap(inner, source)
    # Half a pair, or a second pair, stays among the tensors, and is refused as one that the network has no place for.
    names = next((pair for pair in _NORMALISATION_BUFFERS if set(pair) <= bare.keys()), None)
    return bare, None if names is None else _normalisation(bare.pop(names[0]), bare.pop(names[1]), names, source)


def _bare(name: str) -> str:
    return _NORMALISER.sub("", _PREFIXES.sub("", _WRAPPERS.sub("", name)))


def _state_dicts(value: object, keys: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Mapping[str, Any]]]:
    """Yields each mapping of dotted names to tensors within `value`, with the keys that lead to it."""
    if not isinstance(value, Mapping) or len(keys) > _DEEPEST_NESTING:
        return
    # Not scalars alone: Lightning keeps scores by file name.
    if any(isinstance(name, str) and "." in name and len(getattr(item, "shape", ())) for name, item in value.items()):
        yield keys, value
    else:
        for key, item in value.items():
            yield from _state_dicts(item, (*keys, key))


def _narrowed(found: StateDicts, choice: str, source: object) -> StateDicts:
    """Returns the state dicts under the keys `choice`, or else the part of each one that has it as a prefix."""
    if by_key := {keys: each for keys, each in found.items() if f"{_choices([keys])}.".startswith(f"{choice}.")}:
        return by_key
    parts: dict[tuple[Any, ...], Any] = {}
    for keys, tensors in found.items():
        rests = {f".{_choices([keys])}.{name}".partition(f".{choice}.")[2]: each for name, each in tensors.items()}
        parts[keys] = {name: each for name, each in rests.items() if name}
    if not any(parts.values()):
        raise UserError(f"{source} has no weights under {choice!r}.\nChoose from: {_choices(found)}.")
    return {keys: part for keys, part in parts.items() if part}


def _choices(found: Iterable[tuple[Any, ...]]) -> str:
    return some_of([".".join(map(str, keys)) or "(the whole file)" for keys in found])


def _to_array(value: Any, name: object, source: object) -> np.ndarray:
    """Converts a tensor on any device, or an array, to NumPy. It does not import PyTorch."""
    advice = "Use the plain state dict of a network in floating point, or evaluate the PyTorch module itself."
    if not isinstance(name, str) or not hasattr(value, "shape"):
        raise UserError(f"Among the tensors of {source}, {name!r} is a {type(value).__name__}.\n{advice}")
    try:
        return np.asarray(to_numpy(value))
    except (TypeError, RuntimeError) as error:
        raise UserError(f"Cannot read {name} of {source} ({failures.first_line(error)}).\n{advice}") from error


def _normalisation(mean: np.ndarray, std: np.ndarray, names: tuple[str, str], source: object) -> Normalisation:
    if {mean.size, std.size} <= {1, 3}:
        mean, std = (np.broadcast_to(each.astype(np.float32).ravel(), 3) for each in (mean, std))
        # Larger values are for pixels up to 255, which only the module's own code can scale to.
        if np.all((np.abs(mean) <= 1) & (std > 0) & (std <= 2)):
            return Normalisation(mean.tolist(), std.tolist())
    raise UserError(
        f"The buffers {' and '.join(names)} of {source} are not a mean and a deviation for each channel of pixels in "
        "[0, 1].\nEvaluate the PyTorch module itself, which knows how to use them: arobust.evaluate(torch_module, ...)."
    )
