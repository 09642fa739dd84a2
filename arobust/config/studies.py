"""The sweeps that `--study` names: the paper's tables, and two of our own that fit a laptop."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from arobust.attacks.threats import BALLS
from arobust.config import paper
from arobust.errors import unknown


class Study(NamedTuple):
    """Some configs, and how a sweep varies and evaluates them."""

    experiments: tuple[str, ...]  # configs, such as "cifar10_pvtv2:trades"
    evaluations: tuple[Mapping[str, Any], ...] = ({},)  # the `eval.*` keys of each evaluation that every run gets
    grid: Mapping[str, Sequence[str]] = {}  # the values of each key that is varied
    seeds: tuple[int, ...] = ()  # Without any, each config keeps its own seed.


_SMALLER_RADII = {"eval.eps.l2": 0.5, "eval.eps.l1": 12.0}

STUDIES = {
    **{name: Study(experiments) for name, experiments in paper.EXPERIMENTS.items()},
    "table6": Study(paper.EXPERIMENTS["table6"], evaluations=({"eval.corruptions": True},)),
    "quickstart": Study(
        paper.experiments("digits", ("cnn", "vit"), "vanilla pgd trades"),
        evaluations=({"eval.suite": "fast", "eval.examples": 250, "eval.curves": True},),
    ),
    "mixers": Study(
        ("laptop_mixers",),
        evaluations=(
            {},
            {"eval.suite": "fast", **_SMALLER_RADII},
            {"eval.suite": "distance", "eval.norms": BALLS, "eval.examples": 200, **_SMALLER_RADII},
            {"eval.suite": "fast", "eval.norms": ("l0", "rotation", "stadv", "recolor"), "eval.examples": 200},
        ),
        grid={"model.options.mixer": ("attention", "convolution", "pooling", "mlp", "identity")},
        seeds=(0, 1),
    ),
}


def find(name: str) -> Study:
    if name.lower() not in STUDIES:
        raise unknown("study", name, STUDIES)
    return STUDIES[name.lower()]
