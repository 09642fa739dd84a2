"""The paper's experiments: the runs behind each table, and how a given run differs from the nearest of them."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

from arobust.config import config_files
from arobust.config.keys import training_values
from arobust.config.schema import Settings
from arobust.models import zoo

FAMILIES = {
    "CNN": ("resnet", "preactresnet", "resnext", "wideresnet", "vgg", "densenet"),
    "transformer": ("vit", "mixer", "poolformer", "swin"),
    "hybrid": ("cpvt", "vitae", "cct", "mobilevit", "botnet", "ceit", "coatnet", "cvt", "levit", "pvtv2"),
}
ARCHITECTURES = tuple(name for family in FAMILIES.values() for name in family)
_TEST_EXAMPLES = {"cifar10": 10_000, "cifar100": 10_000, "imagenette": 3_925, "imagenet": 50_000}


class Counterpart(NamedTuple):
    """The experiment of the paper that is nearest to a run, and how the paper evaluated it."""

    experiment: str = ""  # a config such as "cifar10_pvtv2:trades"; empty if the paper has no such experiment
    departures: tuple[str, ...] = ()  # a phrase for each way in which the run differs from it
    radii: Mapping[str, float] = {}
    test_examples: int = 0


def experiments(dataset: str, architectures: tuple[str, ...], variations: str) -> tuple[str, ...]:
    """Returns the config of each architecture under each of the `variations`, which are separated by spaces."""
    return tuple(f"{dataset}_{name}:{each}" for name in architectures for each in variations.split())


EXPERIMENTS = {
    "table1": experiments("imagenette", ARCHITECTURES, "vanilla pgd"),
    "table2": experiments("imagenet", ("vit", "resnet"), "pgd"),
    "table3": experiments("cifar100", ("pvtv2", "coatnet", "vit", "resnet", "wideresnet", "cvt"), "pgd"),
    "table4": experiments("cifar10", ARCHITECTURES, "vanilla trades"),
    "table5": experiments(
        "imagenette", ("pvtv2", "coatnet", "resnet", "wideresnet"), "vanilla+autoaugment pgd+autoaugment"
    ),
    "table6": experiments("imagenette", ARCHITECTURES, "vanilla pgd"),
    "table7": experiments("cifar10", ("pvtv2", "coatnet"), "pgd pgd+nodecay"),
    "table8": experiments("cifar10", ("wideresnet", "botnet"), "pgd"),
    "figure1": experiments("cifar10", ARCHITECTURES, "pgd"),
}


def family(model_name: str) -> str:
    """Returns the paper's group for the network: "CNN", "transformer", "hybrid", or else "other"."""
    entry = zoo.MODELS.get(model_name)
    if entry and entry.family == "cnn":
        return "CNN"
    return next((name for name, members in FAMILIES.items() if entry and entry.family in members), "other")


def counterpart(settings: Settings) -> Counterpart:
    """Finds the paper's experiment with the same data, network and method that differs least from `settings`."""
    ours, dataset, found = training_values(settings), settings.data.name, []
    for experiment, paper in _settings_by_experiment(dataset).items() if settings.train.epochs else ():
        if (paper.model.name, paper.train.method) == (settings.model.name, settings.train.method):
            theirs = training_values(paper)
            differing = [key for key in ours if ours[key] != theirs[key]]
            departures = tuple(f"{key} is {_show(ours[key])}, not {_show(theirs[key])}" for key in differing)
            found.append(Counterpart(experiment, departures, paper.eval.radii, _TEST_EXAMPLES[dataset]))
    return min(found, key=lambda each: len(each.departures), default=Counterpart())


@functools.cache
def _settings_by_experiment(dataset: str) -> dict[str, Settings]:
    names = [name for table in EXPERIMENTS.values() for name in table if name.startswith(f"{dataset}_")]
    return {name: config_files.load_settings(name) for name in dict.fromkeys(names)}


def _show(value: Any) -> str:
    if value is None or value in ("", (), {}):
        return "unset"
    if isinstance(value, tuple):
        return ",".join(map(_show, value))
    return f"{value:g}" if isinstance(value, float) else str(value)
