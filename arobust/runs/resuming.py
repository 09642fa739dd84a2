"""Decides whether a command goes on with the run that its workdir holds, and which values that run keeps."""

import dataclasses
import shlex
from typing import Any

from arobust.config import keys, parsing
from arobust.config.schema import Settings
from arobust.errors import UserError
from arobust.runs import checkpoint_choice, checkpoint_files, migrations, provenance
from arobust.runs.directory import RunDirectory
from arobust.runs.provenance import RunMetadata
from arobust.runtime import user_code

# What a new run takes from `model.weights`, unless the user has chosen it.
KEYS_FROM_WEIGHTS = ("data.image_size", "data.test_crop_fraction", "data.interpolation")


def as_begun(run: RunDirectory, settings: Settings) -> Settings:
    """Returns the settings with which the same command would go on: a default that has changed keeps the run's value.

    It raises if the workdir holds another config's run, or files that a run would overwrite.
    """
    if not run.is_started():
        run.check_free(for_training=True)
        return settings
    stored = run.read_settings()
    settings = parsing.override(settings, _kept_values(stored, settings))
    before = keys.fixed_values(stored)
    differences = [
        f"{key} is {before[key]!r} there and {value!r} here"
        for key, value in keys.fixed_values(settings).items()
        if value != before[key]
    ]
    if len(differences) == 1 and settings.train.epochs > stored.train.epochs > 0:
        raise _more_epochs_error(run, stored.train.epochs, settings.train.epochs)
    if differences:
        more = f", and {len(differences) - 3} more keys differ" if len(differences) > 3 else ""
        raise UserError(
            f"The workdir {run} belongs to another config: {'; '.join(differences[:3])}{more}.\n"
            "Choose another --workdir, or resume with that run's settings."
        )
    return dataclasses.replace(settings, is_from_format_1=stored.is_from_format_1)


def _more_epochs_error(run: RunDirectory, planned: int, asked: int) -> UserError:
    saved = checkpoint_files.saved_steps(run.checkpoints)
    is_finished = bool(saved) and saved[-1] == run.read_metadata().total_steps
    return UserError(
        f"The workdir {run} belongs to another config: train.epochs is {planned} there and {asked} here.\n"
        f"Its learning rate's schedule ends after {planned}. {'To' if is_finished else 'Finish it first. Then, to'} "
        "continue from its weights with a new schedule, use another --workdir and\n"
        f"--config.model.weights={shlex.quote(str(run))} --config.train.epochs={asked - planned}"
    )


def _kept_values(stored: Settings, settings: Settings) -> dict[str, Any]:
    before, asked, kept = keys.values(stored), keys.values(settings), list[str]()
    if settings.model.weights:
        kept += KEYS_FROM_WEIGHTS * (not settings.train.epochs)
        # A factory is never handed an option that only the run names.
        may_inherit = not user_code.is_import_path(settings.model.name)
        kept += ["model.options"] * (may_inherit and settings.model.options.items() <= stored.model.options.items())
    if stored.is_from_format_1:
        kept += [key for key in asked if key.startswith("eval.eps.")]
        for former, current in migrations.DEFAULTS_CHANGED_SINCE_1:
            if former.items() <= before.items() and current.items() <= asked.items():
                kept += former
    return {key: before[key] for key in kept if key not in settings.chosen}


def check_same_training(run: RunDirectory, stored: RunMetadata, now: RunMetadata) -> None:
    """Raises if the data, the objective or the network is not the one that the run has trained with so far."""
    if stored.extra_data_sha256 != now.extra_data_sha256:
        raise UserError(
            f"The run in {run} was started on other extra images than it is now given.\n"
            "Check data.extra, or choose another --workdir."
        )
    if (stored.class_names, stored.train_data_sha256) != (now.class_names, now.train_data_sha256):
        raise UserError(
            f"The run in {run} was started on other training data or classes than it is now given.\n"
            "Check data.dir, or choose another --workdir."
        )
    is_same = {
        "objective (train.method)": _may_be_same_code(stored.objective_sha256, now.objective_sha256),
        "optimizer (optimizer.name)": _may_be_same_code(stored.optimizer_sha256, now.optimizer_sha256),
        "network": provenance.may_be_same(stored.architecture, now.architecture),
    }
    for what in (what for what, holds in is_same.items() if not holds and (now.total_steps or what == "network")):
        raise UserError(
            f"The code of the {what} has changed since the run in {run} began, so it would mix two trainings.\n"
            "Undo the edit, or choose another --workdir. There, model.weights=RUN:STEP starts from this run's weights."
        )


def _may_be_same_code(stored: str | None, now: str | None) -> bool:
    """Compares two hashes of code. Those of bytecode start with Python's version, and say nothing across versions."""
    pythons = {each.partition(":")[0] for each in (stored, now) if each and ":" in each}
    return stored in (now, None) or len(pythons) > 1


def check_best_is_known(run: RunDirectory, step: int) -> None:
    """Raises if a run with validation images has lost its log, and its checkpoints, being of format 1, have no copy."""
    if checkpoint_choice.best_step(run.read_metrics(), step) is None:
        raise UserError(
            f"{run.shown(run.metrics)} is lost, and it alone says which checkpoint is the best.\nRestore it from a "
            "copy, or start a run in another --workdir from one of the checkpoints, with model.weights=RUN:STEP."
        )
