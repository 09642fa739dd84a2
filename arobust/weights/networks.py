"""Builds the network that a config names, and restores a run's network from its checkpoints."""

import inspect
import logging
import os
from collections.abc import Callable
from functools import partial

import jax
from flax import nnx

from arobust.adapters import modules
from arobust.adapters.kinds import kind_of
from arobust.config.schema import Settings
from arobust.errors import DamagedError, UserError, unknown
from arobust.models import layers, zoo
from arobust.runs import checkpoint_choice, checkpoint_files, trust
from arobust.runs.directory import RunDirectory
from arobust.runs.provenance import OWN_MODEL
from arobust.runtime import hosts, shared_gpu, user_code

logger = logging.getLogger(__name__)

_import_factory = partial(user_code.import_named, what="model factory")


def is_factory(name: str) -> bool:
    """Returns whether a `model.name` is a user's own function or class, written as "package.module:name"."""
    return user_code.is_import_path(name)


def check_name(name: str) -> None:
    """Raises unless a network can be built from this `model.name`. A factory's module is imported."""
    if is_factory(name):
        _import_factory(name)
    elif name == OWN_MODEL:
        raise UserError(
            "This run's network was passed in as an object, so the commands cannot rebuild it. In Python, use\n"
            "arobust.evaluate(network, *arobust.load_data(name), eps=..., workdir=workdir). If the run trained it,\n"
            "arobust.load_model(workdir, into=network) gives it those weights. The commands need a factory."
        )
    else:
        zoo.find(name)


def build(settings: Settings, num_classes: int) -> nnx.Module:
    """Returns the network that `model.name` names, with fresh weights."""
    make_room_for_pytorch(settings)
    return apply_speed_settings(_create(settings, num_classes), settings)


def make_room_for_pytorch(settings: Settings) -> None:
    """Keeps JAX from reserving a GPU's memory if the network may be a PyTorch module. Call it before using JAX."""
    if is_factory(settings.model.name) and not settings.train.epochs:
        shared_gpu.start_without_reserving()


def apply_speed_settings(model: nnx.Module, settings: Settings) -> nnx.Module:
    """Applies `model.rematerialize` and `model.fused_attention`, which change speed and memory but not results."""
    if not isinstance(model, nnx.Module):  # `check_output` refuses it
        return model
    if settings.model.rematerialize and not layers.rematerialize_blocks(model):
        logger.warning(
            "model.rematerialize has no effect, since the network keeps no blocks in an arobust.models.layers.Chain."
        )
    if settings.model.fused_attention:
        if not isinstance(model, zoo.Normalized) or settings.model.dtype != "bfloat16":
            raise UserError("model.fused_attention needs a network of the zoo, and model.dtype=bfloat16.")
        if not zoo.uses_fused_attention(model, settings.data.image_size):
            logger.warning("model.fused_attention has no effect, since the network has no attention without a bias.")
        model.fused_attention = True
    return model


def _create(settings: Settings, num_classes: int) -> nnx.Module:
    name, data, own = settings.model.name, settings.data, settings.model.options
    check_name(name)
    options: dict = {"num_classes": num_classes, "image_size": data.image_size, "seed": settings.seed}
    options |= {"mean": data.mean, "std": data.std, "dtype": settings.model.dtype}
    if not is_factory(name):
        return zoo.create_model(name, **options, **zoo.resolve_options(name, own))
    factory = _import_factory(name)
    options["rngs"] = nnx.Rngs(settings.seed) if _takes(factory, "rngs") else None
    given = {key: value for key, value in options.items() if _takes(factory, key)}
    for option in own:
        if option in options:
            raise UserError(f"model.options.{option} cannot be set, since arobust passes `{option}` by itself.")
        if not _takes(factory, option):
            raise unknown(f"option of {name}", option, _signature(factory).parameters.keys() - options.keys())
    given |= own
    try:
        _signature(factory).bind(**given)
    except TypeError as error:
        raise UserError(
            f"The factory {name} is {error}. It may ask for: {', '.join(options)}, and model.options."
        ) from error
    made = factory(**given)
    return kind_of(made).storable(made)


def _signature(factory: Callable[..., nnx.Module]) -> inspect.Signature:
    # An NNX class hides its constructor's signature behind its metaclass.
    return inspect.signature(partial(factory.__init__, None) if inspect.isclass(factory) else factory)


def _takes(factory: Callable[..., nnx.Module], option: str) -> bool:
    parameters = _signature(factory).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    # A factory that passes **options on to `create_model` must not be handed `rngs`.
    return option in parameters or (takes_any and option != "rngs")


def unused_keys(model: nnx.Module, settings: Settings, *, is_given: bool) -> dict[str, str]:
    """Returns the config keys that do not reach this network, each with the reason.

    `is_given` says that the network was passed to `train` as an object.
    """
    name, options = settings.model.name, {"model.dtype": "dtype", "data.mean": "mean", "data.std": "std"}
    if is_given:
        return dict.fromkeys([*options, "model.options"], "the network was passed in as an object, already built")
    if not is_factory(name):
        return {}
    refused = {key: option for key, option in options.items() if not _takes(_import_factory(name), option)}
    return {key: f"the factory {name} takes no argument `{option}`" for key, option in refused.items()}


def check_output(model: nnx.Module, settings: Settings, num_classes: int) -> None:
    """Raises unless the network can be stored, and trained if that is asked, and has a logit for each class."""
    kind = kind_of(model)
    if not kind.is_trainable and (settings.train.epochs or not isinstance(model, nnx.Module)):
        raise UserError(
            "A PyTorch module can be evaluated, but not trained. Pass it to arobust.evaluate, or return it from a "
            "factory and set train.epochs=0.\nTo fine-tune it, give its checkpoint to a zoo network as model.weights."
        )
    if not isinstance(model, nnx.Module):
        raise UserError(
            f"A run needs a flax.nnx.Module, not a {type(model).__name__}.\n"
            "docs/your-model.md shows how to wrap a Linen or Equinox module in one."
        )
    if settings.train.epochs and not modules.count_parameters(model):
        raise UserError(
            "The network has no nnx.Param, so there is nothing to train.\n"
            "Wrap its weights in nnx.Param, or set train.epochs=0 to evaluate it as it is."
        )
    if not kind.is_trainable and (settings.model.weights or hosts.count() > 1):
        raise UserError(
            "A PyTorch factory loads its own weights, and runs on one host. Leave model.weights and the host flags out."
        )
    try:
        found = kind(model, (2, settings.data.image_size, settings.data.image_size, 3)).classes
    except UserError as error:
        raise UserError(
            f"{error}\nA run's images always have three channels: gray ones are repeated as RGB."
        ) from error
    if found != num_classes:
        raise UserError(
            f"The network gives {found} logits, but {settings.data.name} has {num_classes} classes.\n"
            f"Build it with num_classes={num_classes}, or check data.name."
        )


def load_model(
    workdir: str | os.PathLike[str], *, into: nnx.Module | None = None, trust_code: bool = False
) -> nnx.Module:
    """Loads the network of a run.

    Args:
        workdir: The run directory. For other weights than the last, add ":best" or a kept step, as in "runs/a:best".
        into: A network of the same structure, to receive the weights. It is needed only if the run's network was
            passed to `train` as an object, since arobust cannot rebuild that one.
        trust_code: Whether to import and call the factory that the run names, even if you did not start the run.

    Returns:
        The network with those weights, in evaluation mode. It is a PyTorch module if its factory makes one.

    Example:
        >>> import tempfile, arobust, numpy as np
        >>> config = arobust.get_config("quickstart")
        >>> config.train.epochs = 0
        >>> with tempfile.TemporaryDirectory() as workdir:
        ...     _ = arobust.train(config, workdir)
        ...     model = load_model(workdir)
        >>> model(np.zeros((1, 8, 8, 3), np.float32)).shape
        (1, 10)
    """
    place, checkpoint = checkpoint_choice.split_source(os.fspath(workdir))
    run = RunDirectory.open(place, weights_only=True)
    settings = run.read_settings()
    if into is None and not trust_code:
        trust.check(run, settings)
    model = restore(run, into, checkpoint)[0]
    return kind_of(model).original(model)


def restore(run: RunDirectory, into: nnx.Module | None = None, checkpoint: str | None = None) -> tuple[nnx.Module, int]:
    """Returns the run's network, or `into`, with the weights that `read_weights` gives, and their step.

    Without `into` it imports the factory that the run names, so the caller must have checked that with `trust`.
    """
    make_room_for_pytorch(settings := run.read_settings())  # Reading a checkpoint starts JAX.
    stored, step = read_weights(run, checkpoint)
    model = build(settings, len(run.read_metadata().class_names)) if into is None else into
    modules.check_fit(modules.get_weights(model), stored, run)
    modules.set_weights(model, kind_of(model).place(stored))
    model.eval()
    return model, step


def read_weights(run: RunDirectory, checkpoint: str | None = None) -> tuple[checkpoint_files.Arrays, int]:
    """Returns the weights of `checkpoint` ("best", "last" or a step), and their step. No others stand in for them."""
    step = checkpoint_choice.find_step(run, checkpoint)
    try:
        return checkpoint_files.read(run.checkpoints, step, ["weights"])["weights"], step
    except DamagedError as error:
        *earlier, newest = checkpoint_files.saved_steps(run.checkpoints)
        advice = "Restore it from a copy"
        if earlier and step == newest:
            advice += ", or train those steps again with the command that started the run. "
            advice += checkpoint_choice.how_to_name(run, earlier[-1])
        raise DamagedError(f"{error}\n{advice.rstrip('.')}.") from error


def copy_leaders_weights(model: nnx.Module) -> None:
    """Gives every host the leader's weights. Only it reads files, and a user's network may differ by host."""
    if hosts.count() > 1:
        weights = hosts.from_leader(lambda: jax.device_get(modules.get_weights(model)))
        modules.set_weights(model, jax.device_put(weights))
