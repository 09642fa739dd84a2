"""Says what PyTorch weights are assumed to need. A wrong assumption lowers their accuracy without any error."""

from collections.abc import Sequence

import numpy as np
from flax import nnx

from arobust.adapters import modules
from arobust.config.schema import DataSettings
from arobust.models import preactresnet, robustbench
from arobust.weights.weight_files import StoredWeights


def notes(
    model: nnx.Module, stored: StoredWeights, family: robustbench.Family | None, data: DataSettings | None = None
) -> tuple[str, ...]:
    """Returns notes for users about `stored`, which `model` has just loaded. arobust's own weights have no notes.

    `family` is the RobustBench family that they were read as, if any. `data` is a run's data settings. Without it, the
    caller passes images that it has resized itself.
    """
    if stored.is_ours:
        return ()
    images = " ".join([*_normalisation(model, stored, family, data), *_resizing(stored, data)])
    return (images, *([_computation(model, family)] if family else []), *stored.notes)


def _normalisation(
    model: nnx.Module, stored: StoredWeights, family: robustbench.Family | None, data: DataSettings | None
) -> list[str]:
    weights = modules.get_weights(model)
    applied = [np.asarray(weights[name]).tolist() for name in ("mean", "std")]
    start = f"These PyTorch weights get {_pixels(*applied)}"
    if stored.normalisation:
        return [f"{start}, from their buffers {' and '.join(stored.normalisation.names)}."]
    if stored.timm:
        return [f"{start}, from their config.json."]
    keys = "data.mean and data.std" if data else "create_model's mean and std"
    sentences = [f"{start}, from {keys}, which must be those that they were trained with."]
    if family:
        usual = family.statistics(weights["network.head.kernel"].shape[-1])
        if np.allclose(applied, usual, atol=2e-4):
            sentences.append(f"That suits most of RobustBench's {family.title}s, but their files do not say.")
        else:
            mean, std = (_numbers(values, ",") for values in usual)
            setting = f"data.mean={mean} data.std={std}" if data else f"mean=({mean}), std=({std})"
            needs = "other values" if family.normalises else "raw pixels"
            sentences.append(f"Most of RobustBench's {family.title}s need {needs} instead: {setting}.")
    return sentences


def _pixels(mean: Sequence[float], std: Sequence[float]) -> str:
    if (tuple(mean), tuple(std)) == robustbench.RAW_PIXELS:
        return "raw pixels in [0, 1], without normalisation (mean 0 and deviation 1)"
    return f"pixels normalised with mean {_numbers(mean, ', ')} and deviation {_numbers(std, ', ')}"


def _numbers(values: Sequence[float], separator: str) -> str:
    return separator.join(f"{value:.4g}" for value in values)


def _resizing(stored: StoredWeights, data: DataSettings | None) -> list[str]:
    sentences, timm = [], stored.timm
    if data:
        view = f"{data.image_size} px with bilinear resizing and crop fraction {data.test_crop_fraction:g}"
        sentences.append(f"Test images are brought to {view}.")
    ours = (data.image_size, "bilinear", data.test_crop_fraction) if data else None
    if timm and ours != (timm.image_size, timm.interpolation, timm.crop_fraction):
        theirs = f"{timm.image_size} px with {timm.interpolation} resizing and crop fraction {timm.crop_fraction:g}"
        advice = "data.image_size and data.test_crop_fraction set ours" if data else "arobust.evaluate resizes nothing"
        sentences.append(f"timm tests them at {theirs}, so verdicts can differ from its own; {advice}.")
    return sentences


def _computation(model: nnx.Module, family: robustbench.Family) -> str:
    """Returns a note on the choices in which networks with the same tensors differ."""
    sentences = [f"The weights are run as RobustBench's {family.title}, with {family.computes}."]
    if family is robustbench.PREACT_RESNET:
        is_raw = any(isinstance(module, preactresnet.RawBlock) for _, module in nnx.iter_modules(model))
        where, other = ("before", "activated") if is_raw else ("after", "raw")
        sentences.append(
            f"Its shortcuts read a block's input {where} the norm and ReLU. The same file also fits the other kind, "
            f"which is preactresnet_cifar with the option shortcut={other}."
        )
    sentences.append("A checkpoint cannot confirm this, so compare the clean accuracy with the one that you expect.")
    return " ".join(sentences)
