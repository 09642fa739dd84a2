"""Loads existing weights into a network, from a run, an export or a PyTorch model."""

import hashlib
import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from arobust.adapters import modules
from arobust.config.schema import Settings
from arobust.data.datasets.imagenet import IMAGENET
from arobust.data.datasets.imagenette import IMAGENETTE
from arobust.errors import UserError
from arobust.models import baselines, preactresnet, pytorch, robustbench, zoo
from arobust.runs import checkpoint_choice
from arobust.weights import downloads, misfit, networks, preprocessing, sources, weight_files

logger = logging.getLogger(__name__)

Source = str | os.PathLike[str] | Mapping[str, Any]

_HEAD = "network.head."
_IN_MEMORY = "the given state dict"


class Origin(NamedTuple):
    """What a run records of the weights that it started from. The defaults stand for random ones."""

    sha256: str | None = None  # of the source's tensors
    notes: tuple[str, ...] = ()  # what users should know of their preprocessing
    has_normalisation: bool = False  # whether they brought their own input mean and deviation
    is_foreign: bool = False  # whether they are PyTorch's, and so record neither their classes nor their network
    family: robustbench.Family | None = None  # the family of RobustBench whose names they were read by
    has_new_head: bool = False


class _Match(NamedTuple):
    """Says how a source's tensors go into a network."""

    stored: weight_files.StoredWeights  # under the source's names, in the network's layouts
    names: dict[str, str]  # the source's name for each of the network's weights that it should fill
    source: object  # what messages call it
    originals: dict[str, np.ndarray] | None = None  # in PyTorch's layouts; None for arobust's own weights
    family: robustbench.Family | None = None  # the family of RobustBench whose names they are read by


def load_weights(model: nnx.Module, source: Source, *, new_head: bool = False) -> nnx.Module:
    """Fills a network with stored weights.

    Args:
        model: The network, which is changed in place.
        source: A run directory, a safetensors file, a PyTorch checkpoint file, a PyTorch state dict, or a Hugging
            Face name such as "timm/resnet50.a1_in1k", "hf://OWNER/REPOSITORY/FILE" or "robustbench:NAME". PyTorch
            weights fit only the zoo networks that have a PyTorch equivalent; `arobust list models` marks them. A
            checkpoint that holds code is refused without running it. Of several sets of weights, "w.pt:KEY" takes one.
            A run gives its last weights, unless ":best" or a kept step follows, as in "runs/a:best".
        new_head: Whether to leave the layer named `head` as it is, for fine-tuning on other classes.

    Returns:
        `model` itself.

    Example:
        >>> import tempfile, arobust
        >>> config = arobust.get_config("quickstart")
        >>> config.train.epochs = 0
        >>> two_classes = arobust.create_model("small_cnn", num_classes=2, image_size=8)
        >>> with tempfile.TemporaryDirectory() as workdir:
        ...     ten_classes = arobust.train(config, workdir)
        ...     load_weights(two_classes, workdir, new_head=True) is two_classes
        True
    """
    head = modules.get_weights(model).get(f"{_HEAD}kernel")
    match = _match(model, source, "cifar100" if head is not None and head.shape[-1] == 100 else "cifar10")
    if not new_head:
        _check_architecture(model, match)
    elif not _has_head(match):
        raise UserError("new_head needs a layer named `head`, and the network has none. Give its last layer that name.")
    _check_options(model, match)
    _assign(model, match, new_head=new_head)
    for note in preprocessing.assumptions(model, match.stored, match.family):
        logger.warning("%s", note)
    return model


def start_from(model: nnx.Module, settings: Settings, class_names: Sequence[str], *, again: bool = False) -> Origin:
    """Loads `settings.model.weights` into a network for the classes `class_names`.

    Weights for other classes get a new head in training. Evaluation refuses them, except ImageNet's on Imagenette.
    `again` says that a run has already stored them, so nothing is downloaded.
    """
    source, will_train = settings.model.weights, settings.train.epochs > 0
    match = _match(model, source, settings.data.name, again, averaged=not settings.is_from_format_1)
    _check_fit(model, match, new_head=True)  # Another network's head would be mistaken for one for other classes.
    if not will_train and not settings.is_from_format_1:
        _check_architecture(model, match)
    stored, sha256, notes = (
        match.stored,
        _fingerprint(match.stored),
        [*match.stored.notes, *match.stored.about.get("notes", ())],
    )
    if not will_train and stored.timm and stored.timm.crop_mode not in (None, "center"):
        notes.append(
            f"timm makes these weights' test images square by {stored.timm.crop_mode!r}, and these are centre-cropped."
        )
    head = match.names.get(f"{_HEAD}kernel")
    classes = stored.tensors[head].shape[-1] if head in stored.tensors else len(class_names)
    same_classes = classes == len(class_names) and stored.about.get("class_names") in (None, list(class_names))
    if not same_classes and not will_train:
        if classes != 1000 or tuple(class_names) != IMAGENETTE.class_names():
            raise UserError(
                f"{source} was trained on {classes} classes that are not the data's {len(class_names)}: their "
                "number or class names differ.\nEvaluate it on its own data set, or set train.epochs to fine-tune it."
            )
        notes.append(sources.CUT_HEAD)
        kept = list(map(IMAGENET.class_names().index, class_names))
        for path, name in match.names.items():
            if path.startswith(_HEAD):
                stored.tensors[name] = stored.tensors[name][..., kept]
    elif not same_classes:
        done = (
            "its layer `head` is left out"
            if _has_head(match)
            else "its last layer, not being named `head`, is retrained"
        )
        logger.info("%s was trained on other classes, so %s.", source, done)
    _assign(model, match, new_head=(is_new := will_train and not same_classes))
    has_normalisation = bool(stored.timm or stored.normalisation) or "mean" in stored.tensors
    kept_notes = tuple(note for note in notes if not (will_train and note == sources.CUT_HEAD))
    is_foreign = not stored.is_ours and "class_names" not in stored.about
    return Origin(sha256, kept_notes, has_normalisation, is_foreign, match.family, is_new)


def _check_architecture(model: nnx.Module, match: _Match) -> None:
    """Raises if the weights' config.json names an architecture that is not this network, whether or not they fit it."""
    name, theirs = getattr(model, "name", ""), match.stored.timm and match.stored.timm.architecture
    if theirs and theirs not in pytorch.TIMM_ARCHITECTURES.get(name, ()):
        fitting = [each for each, known in pytorch.TIMM_ARCHITECTURES.items() if theirs in known]
        advice = (
            f"Use the network {fitting[0]}." if fitting else "Build it with timm, and evaluate that module as it is."
        )
        raise UserError(
            f"{match.source} is of timm's architecture {theirs!r}, which {name} does not compute.\n{advice}"
        )


def _has_head(match: _Match) -> bool:
    return any(path.startswith((_HEAD, "head.")) for path in match.names)


def _check_options(model: nnx.Module, match: _Match) -> None:
    """Raises if the weights record another value of an option that the tensors do not show."""
    about = match.stored.about
    if match.family is robustbench.PREACT_RESNET and about:
        is_raw = preactresnet.has_raw_shortcuts(zoo.resolve_options(about["model"], about["options"]))
        if is_raw != any("raw_shortcut" in path for path in match.names):
            raise UserError(
                f"{match.source} was trained with shortcut={'raw' if is_raw else 'activated'}, and this network has "
                "the other kind.\nCreate preactresnet_cifar with that option."
            )
    if isinstance(model, zoo.Normalized) and about.get("model") == model.name and "options" in about:
        theirs = zoo.resolve_options(model.name, about["options"])
        for option, value in model.options:
            if option in ("activation", "mixer") and theirs[option] != value:
                raise UserError(
                    f"{match.source} was trained with {option}={theirs[option]}, and this network has {value}.\n"
                    "Create it with the same option, or use arobust.load_model."
                )


def _fingerprint(stored: weight_files.StoredWeights) -> str:
    digest = hashlib.sha256(repr(stored.timm and stored.timm[:2]).encode())
    for name, tensor in sorted(stored.tensors.items()):
        digest.update(name.encode() + tensor.tobytes())
    if stored.normalisation:
        digest.update(repr(tuple(stored.normalisation)).encode())
    return digest.hexdigest()


def _read(source: Source, dataset: str, offline: bool, averaged: bool) -> weight_files.StoredWeights:
    if baseline := baselines.find(source, dataset):
        return weight_files.read_baseline(baseline, offline)
    if isinstance(source, Mapping):
        return weight_files.from_checkpoint(source, _IN_MEMORY)
    if not isinstance(source, str | os.PathLike):
        raise UserError(
            f"The weights must be a path, a Hugging Face name or a state dict, not a {type(source).__name__}.\n"
            "For a PyTorch module, pass module.state_dict(), or give the module itself to arobust.evaluate."
        )
    if run := sources.as_run(os.fspath(source)):
        try:
            tensors = networks.read_weights(run, checkpoint_choice.split_source(os.fspath(source))[1])[0]
        except UserError as error:
            raise downloads.MissingWeightsError(str(error)) from error
        return weight_files.StoredWeights(tensors, True, sources.about_run(run) if run.known_class_names() else {})
    return weight_files.read(source, offline=offline, averaged=averaged)


def _match(model: nnx.Module, source: Source, dataset: str, offline: bool = False, *, averaged: bool = True) -> _Match:
    """Reads the source, pairs its tensors with the model's weights, and transposes them to the model's layouts."""
    stored = _read(source, dataset, offline, averaged)
    source = _IN_MEMORY if isinstance(source, Mapping) else source
    if stored.is_ours:
        return _Match(stored, {path: path for path in modules.get_weights(model)}, source)
    entry = zoo.find(model.name) if isinstance(model, zoo.Normalized) else None
    family = entry.robustbench if entry else None
    equivalents = [renames for renames in (entry and entry.pytorch_names, family and family.names) if renames]
    if not equivalents:
        problem = "These weights were not exported by arobust, and this network has no PyTorch equivalent."
        raise misfit.error(problem, stored.tensors)
    ours = modules.get_weights(model.network)  # type: ignore[attr-defined]
    # A ResNet for CIFAR has two equivalents, which differ only in their names.
    renames = max(equivalents, key=lambda each: sum(pytorch.state_dict_name(p, each) in stored.tensors for p in ours))
    return _Match(
        stored._replace(tensors=pytorch.convert(stored.tensors, ours, renames)),
        {f"network.{path}": pytorch.state_dict_name(path, renames) for path in ours},
        source,
        stored.tensors,
        family if family and renames is family.names else None,
    )


def _check_fit(model: nnx.Module, match: _Match, *, new_head: bool) -> dict[str, str]:
    """Raises unless the source fits `model`, and returns the part of `match.names` that is to be loaded."""
    names, current, tensors = dict(match.names), modules.get_weights(model), dict(match.stored.tensors)
    if new_head:
        for path in [path for path in names if path.startswith((_HEAD, "head."))]:
            tensors.pop(names.pop(path), None)
    try:
        modules.check_fit({name: current[path] for path, name in names.items()}, tensors, match.source)
    except UserError as error:
        if match.originals is None:
            raise
        raise misfit.error(str(error).splitlines()[0], match.originals, set(match.names.values())) from None
    return names


def _assign(model: nnx.Module, match: _Match, *, new_head: bool) -> None:
    names, current, stored = _check_fit(model, match, new_head=new_head), modules.get_weights(model), match.stored
    values: dict[str, Any] = {path: stored.tensors[name] for path, name in names.items()}
    if statistics := stored.normalisation or stored.timm:
        values["mean"], values["std"] = statistics.mean, statistics.std
    arrays = {path: np.array(value, current[path].dtype, order="C") for path, value in values.items()}
    for path, array in arrays.items():
        if np.isnan(array).any():
            raise UserError(
                f"{match.source} has NaNs in {names.get(path, path)}. Use weights from before they appeared."
            )
    modules.set_weights(model, jax.device_put(arrays))
