"""The jobs behind the commands: train, evaluate, analyse, or all three, in a run directory."""

import dataclasses
import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from flax import nnx
from jax.sharding import Mesh
from ml_collections import ConfigDict

from arobust import data
from arobust.analysis import run_analysis
from arobust.config import recipes, validation
from arobust.config.parsing import from_flat, to_flat
from arobust.config.schema import Settings
from arobust.evaluation import run_evaluation, suites
from arobust.evaluation.api import run_columns, threat_models
from arobust.report.render.pages import write_run_page
from arobust.runs import checkpoint_files
from arobust.runs.directory import RunDirectory, override
from arobust.runtime import devices, hosts, modules
from arobust.training import loop
from arobust.training.settings import TrainingPlan
from arobust.weights import loading, networks

logger = logging.getLogger(__name__)


class _Job(NamedTuple):
    run: RunDirectory
    settings: Settings
    model: nnx.Module
    train: data.Split | None
    test: data.Split


def train(
    config: ConfigDict | Mapping[str, Any],
    workdir: str | os.PathLike[str],
    *,
    model: nnx.Module | None = None,
) -> nnx.Module:
    """Trains, or resumes, the run in `workdir`, and returns its network in evaluation mode.

    `model` is a network of one's own, from NHWC pixels in [0, 1] to logits. It is trained in place of the one that
    `config.model.name` names, and is changed in place. After `jax.distributed.initialize`, call it on every host.
    """
    job = _prepare(recipes.to_settings(config), workdir, model)
    with job.run.locked():
        _fit(job)
    return job.model


def train_and_evaluate(config: ConfigDict, workdir: str | os.PathLike[str]) -> dict[str, Any]:
    job = _prepare(recipes.to_settings(config), workdir, None)
    # So that missing files are found out before training.
    hosts.on_each(lambda: run_evaluation.find_corruptions(job.settings, job.test))
    with job.run.locked():
        _fit(job)
        return _evaluate_and_report(job, _plan(job).total_steps)


def evaluate_saved(workdir: str | os.PathLike[str], overrides: Mapping[str, Any]) -> dict[str, Any]:
    run = hosts.on_each(lambda: RunDirectory(workdir))
    stored = from_flat(json.loads(hosts.from_leader(lambda: json.dumps(to_flat(run.settings())))))
    classes = len(hosts.from_leader(run.facts)["class_names"])

    def prepare() -> _Job:
        settings = override(stored, overrides, allowed=("eval.", "data.dir"))
        return _Job(run, settings, networks.build(settings, classes), None, _load_split(settings, "test"))

    job = hosts.on_each(prepare)
    _check_hosts_agree(job)
    step = _restore(job)
    with run.locked():
        return _evaluate_and_report(job, step)


def analyze_saved(workdir: str | os.PathLike[str], overrides: Mapping[str, Any]) -> dict[str, Any]:
    run = RunDirectory(workdir)
    settings = run.settings_with(overrides, allowed=("data.dir", "eval.eps.linf", "eval.examples"))
    model, step = networks.restore(run)
    with run.locked():
        analysis = run_analysis.analyze_run(run, settings, model, step)
        write_run_page(run.path)
    return analysis


def _prepare(settings: Settings, workdir: str | os.PathLike[str], model: nnx.Module | None) -> _Job:
    job = hosts.on_each(lambda: _prepare_this_host(settings, workdir, model))
    _check_hosts_agree(job)
    networks.copy_leaders_weights(job.model)
    return job


def _prepare_this_host(settings: Settings, workdir: str | os.PathLike[str], model: nnx.Module | None) -> _Job:
    """Checks all that can be checked, the quickest first. Nothing is written."""
    if model is None:
        networks.check_name(settings.model.name)
    elif not networks.is_factory(settings.model.name):
        settings = from_flat(to_flat(settings) | {"model.name": networks.OWN_MODEL})
    validation.check(settings)
    validation.check_training(settings, _mesh(settings).size)
    if settings.data.dir:  # so that `eval` finds the data from any directory
        place = str(Path(settings.data.dir).expanduser().absolute())
        settings = dataclasses.replace(settings, data=dataclasses.replace(settings.data, dir=place))
    run = RunDirectory(workdir)
    if hosts.is_leader():
        run.check_belongs(settings)

    test = _load_split(settings, "test")
    train = None  # evaluating existing weights needs no training images
    if settings.train.epochs:
        train = _load_split(settings, "train").first(settings.data.train_examples or 0)
        run_evaluation.check_classes(test, train.class_names)
    model = networks.build(settings, len(test.class_names)) if model is None else networks.tune(model, settings)
    networks.check_output(model, settings, len(test.class_names))
    if settings.model.weights and hosts.is_leader() and not checkpoint_files.saved_steps(run.checkpoints):
        loading.start_from(model, settings.model.weights, test.class_names, will_train=train is not None)
    return _Job(run, settings, model, train, test)


def _check_hosts_agree(job: _Job) -> None:
    if hosts.count() > 1:
        own = ("data.dir", "data.workers", "eval.corruptions_dir")
        keys = {key: value for key, value in to_flat(job.settings).items() if key not in own}
        splits = {"the training data": job.train, "the test data": job.test}
        hosts.check_same(keys | {name: split.fingerprint() for name, split in splits.items() if split})


def _restore(job: _Job) -> int:
    """Gives the job's network the run's newest weights, and returns their step."""
    step = hosts.from_leader(lambda: networks.restore(job.run, job.model)[1])
    networks.copy_leaders_weights(job.model)
    job.model.eval()
    return step


def _load_split(settings: Settings, name: Any) -> data.Split:
    split = data.load_split(settings.data.name, settings.data.dir, name)
    for note in split.notes:
        logger.warning("%s", note)
    return split


def _mesh(settings: Settings) -> Mesh:
    return devices.mesh_for(settings.data.image_size, settings.train.batch_size // settings.train.accumulation_steps)


def _plan(job: _Job) -> TrainingPlan:
    settings = job.settings
    steps_per_epoch = -(-len(job.train or ()) // settings.train.batch_size)
    return TrainingPlan(settings.seed, steps_per_epoch, settings.train, settings.optimizer, settings.attack)


def _fit(job: _Job) -> None:
    (run, settings, model, train, test), plan = job, _plan(job)
    facts = {
        "class_names": list(test.class_names),
        "train_examples": len(train or ()),
        "train_data_sha256": train.fingerprint() if train else None,
        "data_notes": list(train.notes if train else ()),
        "total_steps": plan.total_steps,
        "parameters": modules.count_parameters(model),
        **run_evaluation.environment(_mesh(settings)),
    }
    hosts.from_leader(lambda: run.claim(settings, facts))
    outputs = loop.Outputs(run.checkpoints, run.metrics, run.events, run.publish)
    if hosts.from_leader(lambda: loop.is_finished(plan, outputs)):
        logger.info("Training in %s is already finished.", run)
        _restore(job)
        return
    logger.info(
        "Training %s (%s parameters) on %s, method %s, with %s, in %s",
        *(settings.model.name, f"{facts['parameters']:,}", settings.data.name, settings.train.method),
        *(facts["devices"], run),
    )

    def batches(start_step: int) -> Any:
        assert train is not None
        return data.training_batches(
            train,
            image_size=settings.data.image_size,
            augmentation=settings.data.augmentation,
            batch_size=settings.train.batch_size,
            seed=settings.seed,
            start_step=start_step,
            process_index=hosts.index(),
            process_count=hosts.count(),
            workers=settings.data.workers,
        )

    loop.fit(model, plan, _mesh(settings), batches, lambda snapshot: _monitor(job, snapshot), outputs)
    model.eval()


def _monitor(job: _Job, model: Any) -> dict[str, float]:
    """Clean and PGD accuracy on unaugmented training and test images, at the training radius."""
    settings, values = job.settings, {}
    for name, whole in (("train", job.train), ("test", job.test)):
        assert whole is not None
        evaluator = run_evaluation.examine(
            model, whole.first(settings.train.monitor_examples), settings, show_progress=False
        )
        threats = threat_models({settings.attack.norm: settings.attack.eps})
        found = run_columns(evaluator, suites.find("pgd").columns_for(threats, evaluator.classes))
        values[f"{name}_clean_accuracy"] = found.accuracy["clean"]
        values[f"{name}_robust_accuracy"] = found.accuracy["worst_case"]
        for warning in found.warnings:
            logger.warning("On the %s images, %s", name, warning)
    return values


def _evaluate_and_report(job: _Job, step: int) -> dict[str, Any]:
    run, settings, model, _, test = job
    results = run_evaluation.evaluate_run(run, settings, model, step, test)

    def report() -> None:
        own = run.settings_with({"data.dir": settings.data.dir}, allowed=("data.dir",))
        run_analysis.analyze_run(run, own, model, step)
        write_run_page(run.path)

    hosts.from_leader(report)
    return results
