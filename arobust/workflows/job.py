"""What the commands that use a network share: its run, settings and data, checked on every host."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from flax import nnx

from arobust import data
from arobust.adapters.ends import Ends
from arobust.config import datasets, derived, keys, parsing, validation
from arobust.config.schema import Settings
from arobust.data.split import SplitName, some_of
from arobust.errors import UserError
from arobust.evaluation import model_checks, suites
from arobust.evaluation.evaluator import Evaluator
from arobust.evaluation.stored.array_test_set import TestSet
from arobust.evaluation.stored.subject import Subject
from arobust.evaluation.suite_runner import threat_models
from arobust.runs import records
from arobust.runs.directory import RunDirectory
from arobust.runs.provenance import RunMetadata, training_method
from arobust.runtime import devices, hosts
from arobust.training import objectives, optimizer
from arobust.weights import networks
from arobust.weights.loading import Origin

logger = logging.getLogger(__name__)

TEST_SET_KEYS = ("data.name", "data.dir", "data.test_list", "data.class_order")
_KEYS_OF_EACH_HOST = ("data.dir", "data.extra", "data.workers", "eval.corruptions_dir")


class Job(NamedTuple):
    """A run with its network and data in memory. `train` is None if there is nothing to train.

    `origin` describes the weights that the network started with. Only the leading host knows it. `test_set` is the
    `data.name` of the test images if that is not the run's own.
    """

    run: RunDirectory
    settings: Settings
    model: nnx.Module
    train: data.Split | None
    test: data.Split
    origin: Origin = Origin()
    validation: data.Split | None = None
    extra: data.ExtraImages | None = None
    test_set: str = ""


def check_settings(settings: Settings) -> None:
    """Raises for any mistake that shows without loading the data, importing the user's code or using a device."""
    validation.check_ranges(settings)
    objectives.check_name(settings.train.method)
    optimizer.check_name(settings.optimizer.name)
    suites.check_names(settings.eval.suite)
    if suites.is_randomised(settings.eval.suite) and settings.eval.curves:
        raise UserError(
            "eval.curves uses the suite `distance`, which is not valid for a randomised model. Turn it off."
        )


def with_overrides(stored: Settings, overrides: Mapping[str, str], allowed: tuple[str, ...]) -> Settings:
    """Returns a saved run's settings with the command line's overrides, each of which must be among `allowed`."""
    is_other = overrides.get("data.name", stored.data.name) != stored.data.name
    start = parsing.override(stored, {"data.test_list": "", "data.class_order": None}) if is_other else stored
    settings = parsing.choose(start, overrides)
    validation.check_overrides(overrides, allowed)
    check_settings(settings)
    return with_absolute_paths(settings)


def with_absolute_paths(settings: Settings) -> Settings:
    """Returns the settings with the data's paths made absolute, so that later commands find it from any folder."""
    paths = {"data.dir": settings.data.dir, "data.test_list": settings.data.test_list}
    paths |= {"data.extra": settings.data.extra, "eval.corruptions_dir": settings.eval.corruptions_dir}
    return parsing.override(settings, {key: Path(path).expanduser().absolute() for key, path in paths.items() if path})


def load_split(settings: Settings, name: SplitName, class_names: Sequence[str] | None) -> data.Split:
    """Loads a split of the config's data set, and logs its notes.

    `class_names` are those of a network that already exists. The labels follow their order.
    """
    options = settings.data
    split = datasets.load_split(settings, name, class_names)
    if name == "test":
        size = datasets.attacked_size(settings, split) or options.image_size
        split = split.with_notes(*filter(None, [data.resizing_note(split, size, options.test_crop_fraction)]))
    for warning in split.warnings:
        logger.warning("%s", warning)
    return split


def on_test_set(
    run: RunDirectory, stored: Settings, settings: Settings, model: nnx.Module, class_names: Sequence[str]
) -> Job:
    """Returns the job of a saved run on the test set that `settings` name, with its labels matched to the network's."""
    other = settings.data.name * (settings.data.name != stored.data.name)
    if other:  # An earlier release's rules are for the run's own images.
        settings = dataclasses.replace(settings, is_from_format_1=False)
    test = load_split(settings, "test", class_names)
    if other or settings.data.dir != stored.data.dir:
        test = data.match_classes(test, class_names)
    check_classes(test, class_names)
    return Job(run, settings, model, None, test, test_set=other)


def check_suite(job: Job) -> None:
    """Raises if `eval.suite` has no rule for a threat, or is a user's attack that cannot be imported or run."""
    suite, size, classes = suites.find(job.settings.eval.suite), job.settings.data.image_size, len(job.test.class_names)
    columns = suite.columns_for(threat_models(job.settings.eval.radii), classes)
    suite.revision_for(columns, (size, size, 3), classes, bool(job.settings.eval.targets))


def check_classes(test: data.Split, trained_on: Sequence[str]) -> None:
    """Raises unless the test set has the classes of the training set, in the same order."""
    if list(test.class_names) != list(trained_on):
        raise UserError(
            f"The test set's class names ({some_of(test.class_names)}) are not those of the training set "
            f"({some_of(trained_on)}).\nCheck data.dir."
        )


def unused_counts(job: Job) -> dict[str, str]:
    """Returns the keys that ask for more images than there are, each with the reason that it has no effect."""
    asked = {
        "eval.examples": (job.settings.eval.examples, job.test),
        "data.train_examples": (job.settings.data.train_examples, job.train),
    }
    return {
        key: f"there are only {len(split):,} images"
        for key, (count, split) in asked.items()
        if count and split and count > len(split)
    }


def check_hosts_agree(job: Job) -> None:
    """Raises unless every host has the same settings and the same data. Every host must call it."""
    if hosts.count() > 1:
        shared = {key: value for key, value in keys.values(job.settings).items() if key not in _KEYS_OF_EACH_HOST}
        splits: dict[str, Any] = {
            "the training data": job.train,
            "the extra data": job.extra,
            "the test data": job.test,
        }
        hosts.check_same(shared | {name: split.fingerprint() for name, split in splits.items() if split})


def start_evaluator(job: Job, split: data.Split, **options: Any) -> Evaluator:
    """Returns an evaluator of the job's network on the split's images, on the devices of all hosts."""
    settings, small = job.settings, datasets.attacked_size(job.settings, job.test)
    evaluator = Evaluator.start(
        job.model,
        datasets.test_view(settings.data, split, small),
        split.labels,
        batch_size=settings.eval.batch_size,
        seed=settings.seed,
        mesh=devices.mesh_for(settings.data.image_size),
        saves_on_stop=True,
        search_precision=settings.eval.search_precision,
        ends=Ends(settings.data.image_size, settings.data.interpolation) if small else Ends(),
        **options,
    )
    if baseline := derived.evaluated_baseline(settings):
        model_checks.against_the_leaderboard(evaluator.clean.correct, baseline.name, baseline.clean / 100)
    return evaluator


def target_classes(settings: Settings, test: data.Split) -> np.ndarray | None:
    """Returns the classes that `eval.targets` names. Random ones are the same for every run, so runs compare."""
    classes, rule = len(test.class_names), settings.eval.targets
    offsets = np.random.default_rng(0).integers(1, classes, len(test)) if rule == "random" else 1
    return (test.labels + offsets) % classes if rule else None


def subject_of(
    run: RunDirectory, settings: Settings, model: Any, step: int, test: TestSet, randomised: bool, test_set: str = ""
) -> Subject:
    """Describes a run's network, with the weights of `step`, for a stored evaluation. Every host must call it."""
    metadata = records.from_leader(run.read_metadata, RunMetadata)
    notes = list(dict.fromkeys([*metadata.data_notes, *test.warnings]))
    small = datasets.attacked_size(settings, test) if isinstance(test, data.Split) else None
    about = settings.model.name, training_method(settings.train), notes, small, test_set
    return Subject(model, test, settings.data, len(metadata.class_names), randomised, step, run.checkpoints, *about)


def restore_weights(job: Job, checkpoint: str | None = None) -> int:
    """Gives the job's network the weights of a checkpoint, and returns their step. Every host must call it."""
    step = hosts.from_leader(lambda: networks.restore(job.run, job.model, checkpoint)[1])
    networks.copy_leaders_weights(job.model)
    job.model.eval()
    return step
