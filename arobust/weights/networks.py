"""From a config's `model` section, or a run directory, to a network."""

import importlib
import inspect
import logging
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import jax
from flax import nnx

from arobust.attacks.inputs import count_classes
from arobust.config.schema import Settings
from arobust.errors import UserError
from arobust.models import layers, zoo
from arobust.runs import checkpoint_files
from arobust.runs.directory import RunDirectory
from arobust.runtime import hosts, modules

logger = logging.getLogger(__name__)

# The `model.name` of a run whose network was handed to `train` as an object.
OWN_MODEL = "custom"


def is_factory(name: str) -> bool:
    return ":" in name


def check_name(name: str) -> None:
    if is_factory(name):
        _import_factory(name)
    elif name == OWN_MODEL:
        raise UserError(
            "This run trained a network that was passed in as an object, so arobust cannot rebuild it.\n"
            "Use arobust.load_model(workdir, into=network), or set model.name to a factory, 'package.module:function'."
        )
    else:
        zoo.find(name)


def build(settings: Settings, num_classes: int) -> nnx.Module:
    """The freshly initialised network that `model.name` names."""
    return tune(_create(settings, num_classes), settings)


def tune(model: nnx.Module, settings: Settings) -> nnx.Module:
    """Applies the keys that change how a network computes, and not what."""
    if settings.model.rematerialize and not layers.rematerialize_blocks(model):
        logger.warning("model.rematerialize does nothing here: the network has no layers.Chain named `blocks`.")
    if settings.model.fused_attention:
        if not isinstance(model, zoo.Normalized) or settings.model.dtype != "bfloat16":
            raise UserError("model.fused_attention needs a network of the zoo, and model.dtype=bfloat16.")
        model.fused_attention = True
    return model


def _create(settings: Settings, num_classes: int) -> nnx.Module:
    name, data = settings.model.name, settings.data
    check_name(name)
    options: dict = {"num_classes": num_classes, "image_size": data.image_size, "seed": settings.seed}
    options |= {"mean": data.mean, "std": data.std, "dtype": settings.model.dtype}
    if not is_factory(name):
        return zoo.create_model(name, **options)
    factory = _import_factory(name)
    options["rngs"] = nnx.Rngs(settings.seed)
    # An NNX class hides its constructor's signature behind its metaclass.
    signature = inspect.signature(partial(factory.__init__, None) if inspect.isclass(factory) else factory)
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
    # A factory that passes **options on to `create_model` must not be handed `rngs`.
    given = {
        key: value for key, value in options.items() if key in signature.parameters or (takes_any and key != "rngs")
    }
    try:
        signature.bind(**given)
    except TypeError as error:
        raise UserError(f"The factory {name} is {error}. It may ask for: {', '.join(options)}.") from error
    return factory(**given)


def check_output(model: nnx.Module, settings: Settings, num_classes: int) -> None:
    if not isinstance(model, nnx.Module):
        raise UserError(f"Only a flax.nnx.Module can be trained or restored, not a {type(model).__name__}.")
    size = settings.data.image_size
    found = count_classes(modules.as_classifier(model), (2, size, size, 3))
    if found != num_classes:
        raise UserError(f"The network gives {found} logits, but {settings.data.name} has {num_classes} classes.")


def load_model(workdir: str | os.PathLike[str], *, into: nnx.Module | None = None) -> nnx.Module:
    """A run's network with its newest weights, in evaluation mode.

    `into` is a network of the same structure, which receives the weights. It is needed for a run whose network
    was passed to `train` as an object.
    """
    return restore(RunDirectory(workdir, weights_only=True), into)[0]


def restore(run: RunDirectory, into: nnx.Module | None = None) -> tuple[nnx.Module, int]:
    """The network with the run's newest sound weights, and their step."""
    settings = run.settings()
    model = build(settings, len(run.facts()["class_names"])) if into is None else into
    stored, step = read_weights(run)
    modules.check_fit(modules.get_weights(model), stored, run)
    modules.set_weights(model, jax.device_put(stored))
    model.eval()
    return model, step


def read_weights(run: RunDirectory) -> tuple[checkpoint_files.Arrays, int]:
    if not checkpoint_files.saved_steps(run.checkpoints):
        raise UserError(f"{run} has no checkpoint yet. Train it first, with the command that started it.")
    items = checkpoint_files.read_newest(run.checkpoints, ["weights"])
    if items["step"] < (total := run.facts()["total_steps"]):
        logger.warning("%s is unfinished: these are the weights of step %d of %d.", run, items["step"], total)
    return items["weights"], items["step"]


def copy_leaders_weights(model: nnx.Module) -> None:
    """Only the leading host reads weights. And a user's network may be initialised differently on each."""
    if hosts.count() > 1:
        weights = hosts.from_leader(lambda: jax.device_get(modules.get_weights(model)))
        modules.set_weights(model, jax.device_put(weights))


def _import_factory(name: str) -> Callable[..., nnx.Module]:
    module, _, function = name.partition(":")
    # The installed command, unlike `python launch.py`, does not look in the working directory by itself.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return getattr(importlib.import_module(module), function)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"Cannot import the model factory {name!r}: {error}.\n"
            "Write it as 'package.module:function', importable from the working directory or PYTHONPATH."
        ) from error
