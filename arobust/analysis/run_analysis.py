"""A run's `analysis.json`."""

import math
from typing import Any

import numpy as np
from flax import nnx

from arobust import data
from arobust.analysis import sparsity, theorem
from arobust.attacks.threats import ABSOLUTE_SLACK, RELATIVE_SLACK
from arobust.config.schema import Settings
from arobust.models.two_block import TwoBlock
from arobust.runs.directory import RunDirectory
from arobust.runtime import files, modules

_CHUNK = 256


def analyze_run(run: RunDirectory, settings: Settings, model: nnx.Module, step: int) -> dict[str, Any]:
    """Of the weights of that step, which `model` holds."""
    fingerprint = modules.fingerprint(model)
    analysis = files.read_json(run.analysis) if run.analysis.exists() else {}
    if analysis.get("weights_sha256") != fingerprint:
        analysis = {"weights_sha256": fingerprint, "step": step, **sparsity.describe(model)}
    if isinstance(getattr(model, "network", None), TwoBlock):
        analysis["theorem1"] = _apply_theorem(settings, model)
    files.write_json(run.analysis, analysis)
    return analysis


def _apply_theorem(settings: Settings, model: nnx.Module) -> dict[str, Any]:
    weights = {name: np.asarray(value) for name, value in modules.get_weights(model).items()}
    eps = settings.eval.eps.linf
    blocks = theorem.fold(
        weights["network.attention.kernel"].T, weights["network.head.kernel"].T, weights["mean"], weights["std"]
    )
    train = data.load_split(settings.data.name, settings.data.dir, "train").first(settings.data.train_examples or 0)
    test = data.load_split(settings.data.name, settings.data.dir, "test").first(settings.eval.examples or 0)

    def chunks(split: data.Split) -> Any:
        images = data.EvaluationImages(split, settings.data.image_size, settings.data.test_crop_fraction)
        for start in range(0, len(split), _CHUNK):
            yield images[start : start + _CHUNK].astype(np.float64), split.labels[start : start + _CHUNK]

    data_norm = math.sqrt(sum(np.square(images).sum() for images, _ in chunks(train)))
    slopes = theorem.margin_slopes(blocks)
    radii = np.concatenate([theorem.certified_radii(blocks, slopes, *chunk) for chunk in chunks(test)])
    return {
        "eps": eps,
        "examples": len(test),
        "complexity": theorem.complexity(blocks, examples=len(train), data_norm=data_norm, eps=eps),
        # As far as an attack may go, so that a certified image is never reported as broken.
        "certified_accuracy": float((radii > eps * (1 + RELATIVE_SLACK) + ABSOLUTE_SLACK).mean()),
        "certified_radii": radii.tolist(),
    }
