"""Finds a network's tensors in a PyTorch checkpoint, under the keys and prefixes that training code wraps them in."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from arobust.adapters.tensors import to_numpy
from arobust.data.split import some_of
from arobust.errors import UserError
from arobust.runtime import failures

# The keys that a state dict is usually stored under, in order of preference. RobustBench takes "last" over "best".
_KEYS = ("last", "state_dict", "model_state_dict", "model", "net")
_DEEPEST_NESTING = 3
# DataParallel, torch.compile and wrappers add the words, and nn.Sequential adds the numbers.
_PREFIXES = re.compile(r"^((module|_orig_mod|model|base_model|\d+)\.)+")
# Some of RobustBench's networks hold these layers, and never run them.
_UNUSED = ("sub_block1.", "model_preact_hl1.")
_NORMALISATION_BUFFERS = (("mu", "sigma"), ("mean", "std"), ("normalize.mean", "normalize.std"))


class Normalisation(NamedTuple):
    """Holds the mean and deviation of each colour channel, and the `names` of the buffers that they came from."""

    mean: list[float]
    std: list[float]
    names: tuple[str, str]


def find(checkpoint: object, source: object) -> tuple[dict[str, np.ndarray], tuple[str, ...]]:
    """Returns the state dict in `checkpoint` as arrays, with a note on the choice if it holds several."""
    found = dict(_state_dicts(checkpoint, ()))
    if not found:
        held = (
            f"the keys {some_of(list(checkpoint)) or '(none)'}"
            if isinstance(checkpoint, Mapping)
            else f"a {type(checkpoint).__name__}"
        )
        raise UserError(f"There is no state dict in {source}, only {held}.\nUse what model.state_dict() returns.")
    ranks = {keys: [_KEYS.index(key) if key in _KEYS else len(_KEYS) for key in keys] for keys in found}
    chosen, *others = sorted(found, key=ranks.__getitem__)
    if others and len(_KEYS) in ranks[chosen]:
        raise UserError(
            f"There are several state dicts in {source}: {some_of([_spelled(keys) for keys in found])}.\n"
            "Save the one that you mean by itself, or pass it to arobust.load_weights."
        )
    tensors = {name: _to_array(value, name, source) for name, value in found[chosen].items()}
    if not others:
        return tensors, ()
    passed_over = some_of([_spelled(keys) for keys in others])
    return tensors, (f"The checkpoint holds several networks: {_spelled(chosen)} is used, and not {passed_over}.",)


def unwrap(tensors: Mapping[str, np.ndarray], source: object) -> tuple[dict[str, np.ndarray], Normalisation | None]:
    """Removes the names' prefixes and the layers that never run, and takes out the input's normalisation, if any."""
    bare: dict[str, np.ndarray] = {}
    for stored_name, tensor in tensors.items():
        name = _PREFIXES.sub("", stored_name)
        if name in bare and not np.array_equal(bare[name], tensor):
            both = [other for other in tensors if _PREFIXES.sub("", other) == name]
            raise UserError(
                f"There seems to be more than one network in {source}, which has {some_of(both)}.\n"
                "Save one by itself, or evaluate the whole PyTorch module: arobust.evaluate(torch_module, ...)."
            )
        if not name.startswith(_UNUSED):
            bare[name] = tensor
    # Half a pair, or a second pair, stays among the tensors, and is refused as one that the network has no place for.
    names = next((pair for pair in _NORMALISATION_BUFFERS if set(pair) <= bare.keys()), None)
    return bare, None if names is None else _normalisation(bare.pop(names[0]), bare.pop(names[1]), names, source)


def _state_dicts(value: object, keys: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Mapping[str, Any]]]:
    """Yields each mapping of dotted names to tensors within `value`, with the keys that lead to it."""
    if not isinstance(value, Mapping) or len(keys) > _DEEPEST_NESTING:
        return
    if any(isinstance(name, str) and "." in name and hasattr(item, "shape") for name, item in value.items()):
        yield keys, value
    else:
        for key, item in value.items():
            yield from _state_dicts(item, (*keys, key))


def _spelled(keys: tuple[Any, ...]) -> str:
    return "".join(f"[{key!r}]" for key in keys)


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
            return Normalisation(mean.tolist(), std.tolist(), names)
    raise UserError(
        f"The buffers {' and '.join(names)} of {source} are not a mean and a deviation for each channel of pixels in "
        "[0, 1].\nEvaluate the PyTorch module itself, which knows how to use them: arobust.evaluate(torch_module, ...)."
    )
