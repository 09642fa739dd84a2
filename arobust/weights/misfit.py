"""Explains why PyTorch weights do not fit a network, and looks for the network of the zoo that they do fit."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from flax import nnx

from arobust.adapters import modules
from arobust.errors import UserError
from arobust.models import options, pytorch, zoo

_NAMES_SHOWN = 3
_TRANSFORMERS = re.compile(r"(^|\.)(embeddings|embedder|encoder\.(layer|stages))\.")
_LIVE_ROUTE = (
    "Any PyTorch network can also be evaluated as it is: call arobust.evaluate(torch_module, ...), or set model.name "
    "to a factory that returns the module, with train.epochs=0."
)


def error(problem: str, tensors: Mapping[str, np.ndarray], expected: Collection[str] = ()) -> UserError:
    """Returns an error that gives `problem`, some tensor names from each side, the likely cause and what to do.

    `tensors` are in PyTorch's layouts. `expected` are the names that the network reads, if it has a PyTorch equivalent.
    """
    tensors = {name: tensor for name, tensor in tensors.items() if not pytorch.is_bookkeeping(name)}
    names = f"Their names: {_sample(tensors, expected)}"
    if expected:
        names += f"\nOur names:   {_sample(expected, tensors)}"
    return UserError("\n".join([problem, names, _likely_cause(tensors, expected), _LIVE_ROUTE]))


def _sample(names: Collection[str], others: Collection[str]) -> str:
    """Lists a few of `names`, preferring the weights that are not among `others`."""
    telling = sorted(names, key=lambda name: (name in others, not name.endswith("weight"), name))
    return ", ".join(telling[:_NAMES_SHOWN]) + (", ..." if len(names) > _NAMES_SHOWN else "")


def _likely_cause(tensors: Mapping[str, np.ndarray], expected: Collection[str]) -> str:
    if any(map(_TRANSFORMERS.search, tensors)):
        return "They look like a model of the `transformers` library, whose networks have no equivalents here."
    prefixes = {name.removesuffix(ours) for ours in list(expected)[:1] for name in tensors if name.endswith(f".{ours}")}
    if whole := sorted(each[:-1] for each in prefixes if all(each + ours in tensors for ours in expected)):
        return (
            f"They have our names behind a prefix ({', '.join(whole)}), beside other layers or another copy. To take "
            f"one part alone, name its prefix after the file and a colon, as in weights.pt:{whole[0]}."
        )
    if suggestion := _fitting_network(tensors):
        return suggestion
    shared = sum(name in tensors for name in expected)
    if expected and shared == len(expected) < len(tensors):
        return "They have layers that this network lacks, so they are from a deeper network or a changed one."
    if 2 * shared > min(len(expected), len(tensors)):
        return "They are probably from this family, at another depth, width, image size or number of classes."
    return "They are probably from another family. `arobust list models` marks the networks with a PyTorch equivalent."


def _fitting_network(tensors: Mapping[str, np.ndarray]) -> str | None:
    """Returns a sentence with the name and options of the RobustBench network that `tensors` fit, if there is one."""
    heads = [name for name, tensor in tensors.items() if tensor.ndim == 2]
    if len(heads) != 1:
        return None
    classes, features = tensors[heads[0]].shape
    for name, entry in zoo.MODELS.items():
        family = entry.robustbench
        if not (family and entry.options and pytorch.state_dict_name("head.kernel", family.names) == heads[0]):
            continue
        guess = _guess_options(entry, tensors, features)
        if _fits(name, guess, classes, family.names, tensors):
            keys = " ".join(f"model.options.{key}={options.spelled(value)}" for key, value in guess.items())
            return (
                f"They are a {family.title} for {classes} classes, and fit model.name={name} {keys} "
                "(in Python, these are arguments of create_model)."
            )
    return None


def _guess_options(entry: zoo.Entry, tensors: Mapping[str, np.ndarray], features: int) -> dict[str, Any]:
    """Returns the only options with which `entry` could fit `tensors`, whose head reads `features` channels."""
    kernels = [tensor for name, tensor in tensors.items() if tensor.ndim == 4 and "shortcut" not in name.lower()]
    if entry.family == "wideresnet":  # Its depth counts the three shortcuts, and not the head.
        return {"depth": len(kernels) + 3, "width": features // 64}
    width = next((len(kernel) for kernel in kernels if kernel.shape[1] == 3), 0) / 64
    guess: dict[str, Any] = {"depth": len(kernels) + 1, "width": int(width) if width.is_integer() else width}
    if "final_norm" in entry.options:
        guess["final_norm"] = "bn.weight" in tensors
    return guess


def _fits(
    name: str, guess: dict[str, Any], classes: int, renames: pytorch.Renames, tensors: Mapping[str, np.ndarray]
) -> bool:
    """Tells whether a network has exactly the names and shapes of `tensors`, without allocating its weights."""
    try:
        model: Any = nnx.eval_shape(lambda: zoo.create_model(name, num_classes=classes, image_size=32, **guess))
    except UserError:
        return False
    ours = modules.get_weights(model.network)
    found = {key: tensor.shape for key, tensor in pytorch.convert(tensors, ours, renames).items()}
    return found == {pytorch.state_dict_name(path, renames): weight.shape for path, weight in ours.items()}
