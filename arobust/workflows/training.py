"""Starts or resumes the training of a run, and provides `arobust.train`."""

import contextlib
import dataclasses
import functools
import json
import logging
import os
from collections.abc import Iterator, Mapping
from typing import Any

from flax import nnx
from jax.sharding import Mesh
from ml_collections import ConfigDict

from arobust import data
from arobust.adapters import modules, output_fingerprint
from arobust.adapters.kinds import adapt
from arobust.config import datasets, derived, keys, parsing, recipes, unused, validation
from arobust.config.schema import Settings
from arobust.data.split import Note
from arobust.errors import UserError
from arobust.runs import checkpoint_files, records, resuming, trust
from arobust.runs.directory import RunDirectory
from arobust.runs.provenance import OWN_MODEL, Architecture, RunMetadata
from arobust.runtime import code_hashes, devices, hosts, object_hashes, user_code
from arobust.training import checks, loop
from arobust.training.objectives.base import Objective
from arobust.training.plan import TrainingPlan
from arobust.weights import loading, networks, sources, starting_weights
from arobust.workflows import job as jobs
from arobust.workflows import monitors
from arobust.workflows.job import Job

logger = logging.getLogger(__name__)


def train(
    config: ConfigDict | Mapping[str, Any],
    workdir: str | os.PathLike[str],
    *,
    model: nnx.Module | None = None,
    objective: Objective | type[Objective] | None = None,
    callback: monitors.Callback | None = None,
) -> nnx.Module:
    """Trains a network, or resumes its training. After `jax.distributed.initialize`, call it on every host.

    Args:
        config: A config from `get_config` or `recipe`, or a nested dictionary with the same keys.
        workdir: The run directory, which gets the checkpoints and the log. It may be a `gs://` path.
        model: Your own NNX module, from NHWC pixels in [0, 1] to logits. It is trained in place, instead of the
            network that `config.model.name` names.
        objective: Your own `Objective`, as from a notebook, instead of the one that `config.train.method` names. It is
            an instance, or a class to be made with `config.train.options`.
        callback: A function that is given each new record of the training log, a dictionary with `step`, `epoch`,
            `loss` and the other metrics. With several hosts, only the first calls it.

    Returns:
        The trained network, in evaluation mode.

    Example:
        >>> import tempfile, arobust
        >>> config = arobust.get_config("digits_two_block:vanilla")
        >>> config.train.epochs, config.train.monitor_every_epochs = 1, 0
        >>> with tempfile.TemporaryDirectory() as workdir:
        ...     model = train(config, workdir)
        ...     sorted(os.listdir(f"{workdir}/checkpoints"))
        ['21']
    """
    if not (callback is None or callable(callback)):
        raise UserError(f"callback must be a function that takes a dictionary of metrics. It is {callback!r}.")
    settings = recipes.read(config)
    with contextlib.ExitStack() as held:
        if objective is not None:
            if not issubclass(objective if isinstance(objective, type) else type(objective), Objective):
                raise UserError(f"objective must be an arobust.Objective, or a subclass of it. It is {objective!r}.")
            settings = parsing.choose(settings, {"train.method": held.enter_context(user_code.naming(objective))})
        with prepared(settings, workdir, model) as job, job.run.locked():
            fit(job, callback)
    return job.model


@contextlib.contextmanager
def prepared(settings: Settings, workdir: str | os.PathLike[str], model: nnx.Module | None = None) -> Iterator[Job]:
    """Checks the settings, loads the data and builds the network. It changes no run. Every host must call it."""
    settings = hosts.on_each(lambda: _checked(settings, is_given=model is not None))
    with RunDirectory.open_to_write(workdir) as run:
        settings = _for_run(run, settings)
        # Labels follow the order that the run, or the weights that it starts from, were trained with.
        source = settings.model.weights
        class_names = hosts.from_leader(
            lambda: run.known_class_names() or (sources.class_names(source) if source else None)
        )
        job = hosts.on_each(lambda: _load(run, settings, model, class_names))
        jobs.check_hosts_agree(job)
        networks.copy_leaders_weights(job.model)
        yield job


def _checked(settings: Settings, *, is_given: bool) -> Settings:
    """Makes the quick checks, and returns the settings as the run stores them.

    `is_given` says that the caller passed a network object to `train`.
    """
    settings = derived.completed(settings)
    if not is_given:
        networks.check_name(settings.model.name)
    elif not networks.is_factory(settings.model.name):
        settings = parsing.override(settings, {"model.name": OWN_MODEL})
    jobs.check_settings(settings)
    networks.make_room_for_pytorch(settings)
    validation.check_batch(settings, mesh_of(settings).size)
    return jobs.with_absolute_paths(settings)


def _for_run(run: RunDirectory, settings: Settings) -> Settings:
    """Returns the settings with the values that the run keeps, or its weights record. Every host must call it."""

    def decide() -> str:
        decided, why = resuming.as_begun(run, settings), "The run keeps the values that it was begun with"
        if not run.is_started():
            decided, why = starting_weights.as_recorded(settings), "These values come from model.weights"
        before, after = keys.values(settings), keys.values(decided)
        changes = {key: value for key, value in after.items() if value != before[key]}
        if changes:
            kept = ", ".join(f"{key}={keys.spelled(value)}" for key, value in changes.items())
            logger.info("%s: %s.", why, kept)
        return json.dumps([changes, decided.is_from_format_1])

    changes, is_from_format_1 = json.loads(hosts.from_leader(decide))
    return dataclasses.replace(parsing.override(settings, changes), is_from_format_1=is_from_format_1)


def _load(
    run: RunDirectory,
    settings: Settings,
    model: nnx.Module | None,
    class_names: list[str] | None,
) -> Job:
    is_given, reasons = model is not None, checks.review_settings(settings)
    test = jobs.load_split(settings, "test", class_names)
    classes = len(test.class_names)
    train = held_out = extra = None  # Evaluating existing weights needs no training images.
    if settings.train.epochs:
        train, held_out = datasets.training_part(settings, jobs.load_split(settings, "train", class_names))
        extra = datasets.load_extra(settings, classes)
        jobs.check_classes(test, train.class_names)
    model = networks.build(settings, classes) if model is None else networks.apply_speed_settings(model, settings)
    networks.check_output(model, settings, classes)
    start = starting_weights.start(model, run, settings, test) if hosts.is_leader() else loading.Origin()
    job = Job(run, settings, model, train, test, start, held_out, extra)
    job = job._replace(test=_apart_from_training(job))
    jobs.check_suite(job)
    checks.try_own_code(model, make_plan(job), mesh_of(settings))

    reasons |= networks.unused_keys(model, settings, is_given=is_given) | jobs.unused_counts(job)
    if not test.order_is_ambiguous:
        reasons["data.class_order"] = "the classes are not folders whose numbers sort in two ways"
    if start.has_normalisation:
        reasons |= dict.fromkeys(("data.mean", "data.std"), "model.weights brings its own normalisation")
    unused.warn(settings, unused.chosen_keys(settings), reasons)
    for note in start.notes:
        logger.warning("%s", note)
    return job


def _apart_from_training(job: Job) -> data.Split:
    """Returns the test set, or raises if it would be trained on. A run of format 1 must resume, and so gets a note."""
    try:
        data.check_no_overlap(job.test, job.train, job.extra)
    except UserError as error:
        if not job.settings.is_from_format_1:
            raise
        logger.warning("%s", text := str(error).splitlines()[0])
        return job.test.with_notes(Note("content", text))
    return job.test


def make_plan(job: Job) -> TrainingPlan:
    settings = job.settings
    steps_per_epoch = -(-len(job.train or ()) // settings.train.batch_size)
    sections = settings.train, settings.optimizer, settings.attack
    shape = settings.data.image_size, len(job.test.class_names)
    return TrainingPlan(settings.seed, steps_per_epoch, *sections, *shape, settings.is_from_format_1)


def fit(job: Job, callback: monitors.Callback | None = None) -> None:
    """Brings the job's network to the end of training, from the newest checkpoint. The run must be locked."""
    run, settings, plan, mesh = job.run, job.settings, make_plan(job), mesh_of(job.settings)
    radii, method = plan.radii if plan.total_steps else {}, settings.train.method
    classifier = adapt(job.model, (2, settings.data.image_size, settings.data.image_size, 3))
    metadata = RunMetadata(
        class_names=list(job.test.class_names),
        train_examples=len(job.train or ()),
        train_data_sha256=job.train.fingerprint() if job.train else None,
        data_notes=[*(job.train.warnings if job.train else ()), *job.origin.notes],
        total_steps=plan.total_steps,
        parameters=modules.count_parameters(job.model),
        versions=records.library_versions(),
        devices=devices.describe(mesh) if classifier.is_trainable else classifier.describe_devices(),
        initial_weights_sha256=job.origin.sha256,
        training_radii=radii,
        objective_sha256=_hash_code(method, settings),
        optimizer_sha256=_hash_code(settings.optimizer.name, settings),
        extra_examples=len(job.extra or ()),
        extra_data_sha256=job.extra.fingerprint() if job.extra else None,
        is_from_format_1=settings.is_from_format_1,
    )
    hosts.from_leader(lambda: _claim(job, metadata))
    if hosts.from_leader(lambda: loop.is_finished(plan, run)):
        logger.info("Training in %s is already finished.", run)
        jobs.restore_weights(job)
        return
    network = f"{settings.model.name} ({metadata.parameters:,} parameters)"
    if settings.train.epochs:
        how = f"on {settings.data.name}, method {method}, with {metadata.devices}"
        logger.info("Training %s %s, in %s", network, how, run)
    else:
        logger.info("Saving %s in %s without training it, since train.epochs is 0.", network, run)
    if settings.train.epochs and settings.train.monitor_every_epochs:
        sample = f"up to {settings.train.monitor_examples:,} images of each set"
        logger.info("The train and test accuracies by epoch are on %s, and the robust ones under PGD-20.", sample)
    watching = monitors.monitors(job, radii), monitors.listener(settings, callback)
    loop.fit(job.model, plan, mesh, functools.partial(batches, job), run, *watching)
    job.model.eval()


def _hash_code(name: str, settings: Settings) -> str | None:
    """Returns a hash of the user's objective or optimizer of this name, or None for one of ours."""
    if not (user_code.is_import_path(name) and settings.train.epochs):
        return None
    if settings.is_from_format_1:
        return code_hashes.of_file(name)
    of_source = None if user_code.is_given(name) else code_hashes.of_code(name)
    return of_source or object_hashes.of_object(user_code.import_named(name, "code"))


def _claim(job: Job, metadata: RunMetadata) -> None:
    """Records a new run, or confirms that the stored one is of this training."""
    run, settings, size = job.run, job.settings, job.settings.data.image_size
    resuming.as_begun(run, settings)  # Another process may have begun a run here before the lock was taken.
    reached = max(checkpoint_files.saved_steps(run.checkpoints), default=None)
    is_users = networks.is_factory(settings.model.name) or settings.model.name == OWN_MODEL
    if (reached or 0) < metadata.total_steps and (reached is None or is_users):
        # Without gradients, which would take several times as long to compile.
        found = output_fingerprint.of_architecture(adapt(job.model, (output_fingerprint.BATCH, size, size, 3)), False)
        metadata = records.replace(metadata, architecture=Architecture(*found))
    # A run that has trained nothing has no record to lose, and one without a checkpoint starts from today's inputs.
    if goes_on := bool(reached or (reached == 0 and run.known_class_names())):
        resuming.check_same_training(run, run.read_metadata(), metadata)
    if job.validation and reached and make_plan(job).steps_per_epoch < reached < metadata.total_steps:
        resuming.check_best_is_known(run, reached)
    run.write_start(settings, None if goes_on else metadata)
    trust.remember(settings, f"{settings.model.name},{settings.eval.suite}")


def mesh_of(settings: Settings) -> Mesh:
    return devices.mesh_for(settings.data.image_size, settings.train.batch_size // settings.train.accumulation_steps)


def batches(job: Job, start_step: int) -> Any:
    """Returns this host's share of the training batches, from this step on."""
    assert job.train is not None
    return data.training_batches(
        job.train,
        image_size=job.settings.data.image_size,
        interpolation=job.settings.data.interpolation,
        augmentation=job.settings.data.augmentation,
        batch_size=job.settings.train.batch_size,
        seed=job.settings.seed,
        start_step=start_step,
        process_index=hosts.index(),
        process_count=hosts.count(),
        workers=job.settings.data.workers,
        feeds_accelerator=not devices.is_cpu(mesh_of(job.settings)),
        extra=job.extra,
        extra_per_batch=job.settings.extra_per_batch,
    )
