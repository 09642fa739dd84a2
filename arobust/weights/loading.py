"""Loads existing weights into a network, from a run, an export or a PyTorch model."""

import hashlib
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from arobust.config.schema import Settings
from arobust.errors import UserError
from arobust.models import pytorch, zoo
from arobust.runs.directory import RunDirectory
from arobust.runtime import modules
from arobust.weights import networks, preprocessing, weight_files

logger = logging.getLogger(__name__)

_HEAD = "network.head."
# Imagenette's classes, and their places among ImageNet's thousand.
_IMAGENETTE = {
    "n01440764": 0,
    "n02102040": 217,
    "n02979186": 482,
    "n03000684": 491,
    "n03028079": 497,
    "n03394916": 566,
    "n03417042": 569,
    "n03425413": 571,
    "n03445777": 574,
    "n03888257": 701,
}


class Origin(NamedTuple):
    """What a run records of the weights that it started from. The defaults stand for random ones.

    Attributes:
        sha256: A hash of the source's tensors.
        notes: What users should know of their preprocessing.
        has_normalisation: Whether they brought their own input mean and deviation.
    """

    sha256: str | None = None
    notes: tuple[str, ...] = ()
    has_normalisation: bool = False


def load_weights(model: nnx.Module, source: str | os.PathLike[str], *, new_head: bool = False) -> nnx.Module:
    """Fills a network with stored weights.

    Args:
        model: The network, which is changed in place.
        source: A run directory, a safetensors file, or a Hugging Face name such as "timm/resnet50.a1_in1k".
            PyTorch weights fit only the zoo networks that have a PyTorch twin; `arobust list models` marks them.
        new_head: Whether the last layer keeps the values that it has, for fine-tuning on other classes.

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
    stored = _read(model, source)
    _assign(model, stored, source, new_head=new_head)
    if not stored.is_ours:
        logger.warning("%s", preprocessing.describe(model, stored.timm))
    return model


def start_from(model: nnx.Module, settings: Settings, class_names: Sequence[str], *, offline: bool = False) -> Origin:
    """Loads `settings.model.weights` into a network for the classes `class_names`.

    If the weights are for other classes, the network keeps its own head for training, and evaluation is refused.
    """
    source, will_train = settings.model.weights, settings.train.epochs > 0
    stored = _read(model, source, offline)
    sha256 = _fingerprint(stored)
    head = _names(model, stored).get(f"{_HEAD}kernel")
    classes = stored.tensors[head].shape[-1] if head in stored.tensors else len(class_names)
    same_classes = classes == len(class_names) and stored.class_names in (None, list(class_names))
    if not same_classes and not will_train:
        if classes != 1000 or list(class_names) != list(_IMAGENETTE):
            raise UserError(
                f"{source} was trained on {classes} classes that are not the data's {len(class_names)}: their "
                "number or class names differ.\nEvaluate it on its own data set, or set train.epochs to fine-tune it."
            )
        logger.info("Keeping the 10 of ImageNet's 1,000 logits that are Imagenette's classes.")
        for path, name in _names(model, stored).items():
            if path.startswith(_HEAD):
                stored.tensors[name] = stored.tensors[name][..., list(_IMAGENETTE.values())]
    elif not same_classes:
        logger.info("%s was trained on other classes, so the network gets a new head.", source)
    _assign(model, stored, source, new_head=will_train and not same_classes)
    notes = () if stored.is_ours else (preprocessing.describe(model, stored.timm, settings.data),)
    return Origin(sha256, notes, has_normalisation=bool(stored.timm) or "mean" in stored.tensors)


def class_names_of(source: str) -> list[str] | None:
    """Returns the classes, in order, that a local run or export was trained on. None for any other source."""
    path = Path(source).expanduser()
    return RunDirectory(path).known_class_names() or weight_files.class_names(path)


def _fingerprint(stored: weight_files.StoredWeights) -> str:
    digest = hashlib.sha256(repr(stored.timm and stored.timm[:2]).encode())
    for name, tensor in sorted(stored.tensors.items()):
        digest.update(name.encode() + tensor.tobytes())
    return digest.hexdigest()


def _read(model: nnx.Module, source: str | os.PathLike[str], offline: bool = False) -> weight_files.StoredWeights:
    """Returns the source's tensors under their own names, transposed to the layouts that `model` uses."""
    run = RunDirectory.open(source, weights_only=True)
    if run.looks_like_a_run():
        return weight_files.StoredWeights(networks.read_weights(run)[0], True, run.read_facts().class_names)
    stored = weight_files.read(source, offline=offline)
    if stored.is_ours:
        return stored
    renames = _twin_names(model)
    return stored._replace(tensors=pytorch.convert(stored.tensors, modules.get_weights(model.network), renames))  # type: ignore[attr-defined]


def _twin_names(model: nnx.Module) -> pytorch.Renames:
    renames = zoo.find(model.name).twin_names if isinstance(model, zoo.Normalized) else None
    if renames is None:
        raise UserError(
            "These weights were not exported by arobust, and this network has no PyTorch twin to read them as.\n"
            "`arobust list models` marks the networks that have one."
        )
    return renames


def _names(model: nnx.Module, stored: weight_files.StoredWeights) -> dict[str, str]:
    """Maps each of the model's weights that the source should fill to the name that it has in the source."""
    paths = modules.get_weights(model)
    if stored.is_ours:
        return {path: path for path in paths}
    renames, inner = _twin_names(model), (path.removeprefix("network.") for path in paths if "." in path)
    return {f"network.{path}": pytorch.twin_name(path, renames) for path in inner}


def _assign(model: nnx.Module, stored: weight_files.StoredWeights, source: object, *, new_head: bool) -> None:
    names, current, tensors = _names(model, stored), modules.get_weights(model), dict(stored.tensors)
    if new_head:
        for path in [path for path in names if path.startswith((_HEAD, "head."))]:
            tensors.pop(names.pop(path), None)
    modules.check_fit({name: current[path] for path, name in names.items()}, tensors, source)
    values: dict[str, Any] = {path: tensors[name] for path, name in names.items()}
    if stored.timm:
        values["mean"], values["std"] = stored.timm.mean, stored.timm.std
    arrays = {path: np.array(value, current[path].dtype, order="C") for path, value in values.items()}
    for path, array in arrays.items():
        if np.isnan(array).any():
            raise UserError(f"{source} has NaNs in {names.get(path, path)}. Use weights from before they appeared.")
    modules.set_weights(model, jax.device_put(arrays))
