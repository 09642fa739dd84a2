"""Says which preprocessing PyTorch weights get. Another than they were trained with lowers accuracy in silence."""

import numpy as np
from flax import nnx

from arobust.config.schema import DataSettings
from arobust.runtime import modules
from arobust.weights.weight_files import TimmPreprocessing


def describe(model: nnx.Module, timm: TimmPreprocessing | None, data: DataSettings | None = None) -> str:
    """Returns a few sentences on how images reach `model`, and how timm would treat them if that differs.

    `data` is a run's data settings. Without it, the caller passes images that it has resized itself.
    """
    weights = modules.get_weights(model)
    mean, std = (", ".join(f"{value:.4g}" for value in np.asarray(weights[name])) for name in ("mean", "std"))
    keys = "data.mean and data.std" if data else "create_model's mean and std"
    source = "from their config.json" if timm else f"from {keys}, which must be those that they were trained with"
    sentences = [f"These PyTorch weights get pixels normalised with mean {mean} and deviation {std}, {source}."]
    if data:
        view = f"{data.image_size} px with bilinear resizing and crop fraction {data.test_crop_fraction:g}"
        sentences.append(f"Test images are brought to {view}.")
    ours = (data.image_size, "bilinear", data.test_crop_fraction) if data else None
    if timm and ours != (timm.image_size, timm.interpolation, timm.crop_fraction):
        theirs = f"{timm.image_size} px with {timm.interpolation} resizing and crop fraction {timm.crop_fraction:g}"
        advice = "data.image_size and data.test_crop_fraction set ours" if data else "arobust.evaluate resizes nothing"
        sentences.append(f"timm tests them at {theirs}, so verdicts can differ from its own; {advice}.")
    return " ".join(sentences)
