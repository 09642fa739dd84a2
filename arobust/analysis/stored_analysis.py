"""Analyses a run's weights, and stores the result in the run."""

import dataclasses
import math
from typing import Any

import numpy as np
from flax import nnx

from arobust import data
from arobust.adapters import modules
from arobust.analysis import sparsity, theorem
from arobust.attacks.threats.base import with_slack
from arobust.config import datasets
from arobust.config.schema import Settings
from arobust.models.two_block import TwoBlock
from arobust.runs import records
from arobust.runs.analysis import Analysis, Certificate
from arobust.runs.directory import RunDirectory

_CHUNK = 256


@dataclasses.dataclass(frozen=True)
class _ImagesOf:
    extra: data.ExtraImages

    def __len__(self) -> int:
        return len(self.extra)

    def __getitem__(self, index: int) -> np.ndarray:
        return self.extra[index][0]


def analyze_run(run: RunDirectory, settings: Settings, model: nnx.Module, step: int) -> Analysis:
    """Writes and returns the analysis of `model`, which holds the run's weights of `step`."""
    analysis = run.read_analysis()
    names = [layer.name for layer in sparsity.find_layers(model)]
    is_current = analysis and analysis.weights_sha256 == modules.fingerprint(model)
    if not (analysis and is_current and [layer.name for layer in analysis.layers] == names):
        analysis = sparsity.describe(model, step)
    analysis = records.replace(analysis, theorem1=certify(settings, model, run.read_metadata().class_names))
    run.write_analysis(analysis)
    return analysis


def certify(settings: Settings, model: nnx.Module, class_names: list[str]) -> Certificate | None:
    """Applies Theorem 1 at `eval.eps.linf`. Returns None for any network but `two_block`, the only one it covers."""
    if not isinstance(getattr(model, "network", None), TwoBlock):
        return None
    weights = {name: np.asarray(value) for name, value in modules.get_weights(model).items()}
    eps = settings.eval.eps.linf
    blocks = theorem.fold(
        weights["network.attention.kernel"].T, weights["network.head.kernel"].T, weights["mean"], weights["std"]
    )
    train = datasets.training_part(settings, datasets.load_split(settings, "train", class_names))[0]
    extra = datasets.load_extra(settings, len(class_names)) if settings.train.epochs else None
    test = datasets.load_split(settings, "test", class_names).first(settings.eval.examples or 0)

    def chunks(split: data.Split) -> Any:
        images = datasets.test_view(settings.data, split)
        for start in range(0, len(split), _CHUNK):
            yield images[start : start + _CHUNK].astype(np.float64), split.labels[start : start + _CHUNK]

    trained_on = [train]
    if extra:
        trained_on.append(data.Split(_ImagesOf(extra), np.zeros(len(extra), np.int32), train.class_names))
    data_norm = math.sqrt(sum(np.square(images).sum() for split in trained_on for images, _ in chunks(split)))
    slopes = theorem.margin_slopes(blocks)
    radii = np.concatenate([theorem.certified_radii(blocks, slopes, *chunk) for chunk in chunks(test)])
    return Certificate(
        eps=eps,
        examples=len(test),
        complexity=theorem.complexity(blocks, examples=sum(map(len, trained_on)), data_norm=data_norm, eps=eps),
        # Attacks may overstep the radius by this much, and a certified image must never be reported as broken.
        certified_accuracy=float((radii > with_slack(eps)).mean()),
        certified_radii=radii.tolist(),
    )
