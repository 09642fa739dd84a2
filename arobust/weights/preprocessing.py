"""Deals with what PyTorch's weights do not record. A wrong choice loads without an error, and lowers every figure."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from flax import nnx

from arobust import data
from arobust.adapters import modules
from arobust.adapters.kinds import adapt
from arobust.config import datasets, keys, parsing
from arobust.config.schema import Settings
from arobust.errors import UserError
from arobust.models import robustbench, zoo
from arobust.runtime import devices
from arobust.weights.weight_files import StoredWeights

_HALVES = ((0.5,) * 3, (0.5,) * 3)
_BATCH, _IMAGES, _IMAGES_FOR_A_LARGE_NETWORK, _LARGE = 8, 256, 64, 5e6


def open_choices(
    settings: Settings, classes: int, family: robustbench.Family | None, asks_pixels: bool
) -> list[dict[str, Any]]:
    """Returns each usual way to set what the user has yet to choose, as values by config key. None if all is chosen."""
    questions: list[list[dict[str, Any]]] = []
    if family and family.doubt and settings.model.name in zoo.MODELS and family.doubt[0] not in settings.model.options:
        option, values, network = family.doubt
        name = {} if settings.model.name == network else {"model.name": network}
        questions.append([name | {f"model.options.{option}": value} for value in values])
    if asks_pixels and not {"data.mean", "data.std"} <= settings.chosen:
        cifar = [robustbench.PREACT_RESNET.statistics(classes)] if settings.data.image_size < 64 else []
        usual = [
            robustbench.RAW_PIXELS,
            (settings.data.mean, settings.data.std),
            *cifar,
            zoo.IMAGENET_STATISTICS,
            _HALVES,
        ]
        questions.append([{"data.mean": mean, "data.std": std} for mean, std in dict.fromkeys(usual)])
    return [
        {key: value for part in parts for key, value in part.items()}
        for parts in itertools.product(*questions)
        if parts
    ]


def refusal(
    settings: Settings, choices: list[dict[str, Any]], load: Callable[[Settings], nnx.Module], test: data.Split | None
) -> UserError:
    """Returns the error that asks for one of `choices`, each with its clean accuracy on `test` if that is given."""
    lines = [" ".join(f"--config.{key}={keys.spelled(value)}" for key, value in choice.items()) for choice in choices]
    what = [key.rpartition(".")[2] for key in choices[0] if key.startswith("model.options")]
    what += ["normalisation"] * ("data.mean" in choices[0])
    listed = "The usual choices are:"
    if test is not None:
        measured = list(_accuracies(settings, choices, load, test))
        lines = [f"{correct.mean():6.1%}  {line}" for correct, line in zip(measured, lines, strict=True)]
        listed = f"The usual choices, with their clean accuracy on {len(measured[0])} test images, are:"
    start = (
        f"{settings.model.weights} does not record its {' and '.join(what)}, and a wrong one would lower every figure."
    )
    return UserError("\n  ".join([f"{start}\nSet what the weights were trained with. {listed}", *lines]))


def _accuracies(
    settings: Settings, choices: list[dict[str, Any]], load: Callable[[Settings], nnx.Module], test: data.Split
) -> Iterator[np.ndarray]:
    """Yields, for each choice, whether each of a few test images is classified correctly."""
    for choice in choices:
        model = load(parsing.override(settings, choice))
        few = test.first(_IMAGES if modules.count_parameters(model) < _LARGE else _IMAGES_FOR_A_LARGE_NETWORK)
        images = datasets.test_view(settings.data, few)
        classifier = adapt(model, (_BATCH, *images.shape[1:]), offered_mesh=devices.data_mesh(jax.local_devices()[:1]))
        batches = np.resize(np.arange(len(few)), (-(-len(few) // _BATCH), _BATCH))
        answers = np.concatenate([classifier.logits(images[rows], rows).argmax(-1) for rows in batches])
        yield answers[: len(few)] == few.labels


def resizing_notes(settings: Settings, test: data.Split) -> list[str]:
    """Returns a note if test images are resized in the recipe's way for weights that do not say which way is theirs."""
    options = settings.data
    is_resized = options.test_crop_fraction < 1 or test.images[0].shape[:2] != (options.image_size,) * 2
    if not is_resized or {"data.test_crop_fraction", "data.interpolation"} <= settings.chosen:
        return []
    return [
        f"These PyTorch weights do not record how their test images were resized. They get {options.interpolation} "
        f"resizing and the crop fraction {options.test_crop_fraction:g}, which data.interpolation and "
        "data.test_crop_fraction set."
    ]


def assumptions(model: nnx.Module, stored: StoredWeights, family: robustbench.Family | None) -> list[str]:
    """Returns what `load_weights` cannot confirm of the network that its caller has built, and any other notes."""
    found = [*stored.notes, *stored.about.get("notes", ())]
    if not (stored.is_ours or stored.normalisation or stored.timm):
        mean, std = (
            ", ".join(f"{x:.4g}" for x in np.asarray(modules.get_weights(model)[name])) for name in ("mean", "std")
        )
        found.append(
            f"These PyTorch weights do not record their normalisation. They get the mean {mean} and the deviation "
            f"{std}, which create_model's mean and std set, and which must be those that they were trained with."
        )
    if family and family.doubt and not stored.about:
        option, values, network = family.doubt
        found.append(
            f"A checkpoint of a {family.title} does not record its {option}, which is {' or '.join(values)}. "
            f"Set that option of {network} to the one that it was trained with."
        )
    return found
