"""Does what `evaluate(workdir=...)` adds: stores the evaluation in a run directory, and writes its report."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from flax import nnx

from arobust.adapters import any_model, modules
from arobust.analysis import sparsity
from arobust.attacks.threats import ThreatModel
from arobust.config import parsing
from arobust.config.schema import Settings
from arobust.errors import UserError
from arobust.evaluation.evaluator import Evaluator
from arobust.evaluation.results import AdversarialImages, Evaluation, StoredColumn
from arobust.evaluation.stored import run_evaluation
from arobust.evaluation.stored.array_test_set import ArrayTestSet
from arobust.evaluation.suites import Suite
from arobust.report.render import pages
from arobust.runs import checkpoint_choice, checkpoint_files, records
from arobust.runs.directory import RunDirectory
from arobust.runtime import devices, hosts
from arobust.weights import networks

_ALL_IMAGES_MEGABYTES = 1e12  # `Evaluation.adversarial` promises every image.


def evaluate_in_workdir(
    workdir: str | os.PathLike[str], model: Any, evaluator: Evaluator, suite: Suite, threats: Sequence[ThreatModel]
) -> Evaluation:
    """Runs or resumes the evaluation. `workdir` may be new, an earlier call's, or the run that trained the model."""
    if hosts.count() > 1:
        raise UserError("evaluate(workdir=...) works in a single process. Leave `workdir` out, or use `arobust eval`.")
    with RunDirectory.open_to_write(workdir) as run:
        return _evaluate(run, any_model.storable(model), evaluator, suite, threats)


def _evaluate(
    run: RunDirectory, model: Any, evaluator: Evaluator, suite: Suite, threats: Sequence[ThreatModel]
) -> Evaluation:
    driver = evaluator.driver
    test = ArrayTestSet(driver.images, driver.labels)
    asked = {"seed": driver.seed, "eval.suite": suite.name, "eval.norms": [threat.name for threat in threats]}
    asked |= {f"eval.eps.{threat.name}": threat.eps for threat in threats}
    is_trained_here = run.is_started() and not _only_holds_evaluations(run)
    own = run.read_settings() if is_trained_here else _settings_of_arrays(driver.images.shape[1], asked)
    if not run.is_started():
        run.check_belongs(own)
    with run.locked():
        step = _step_of(run, own, model, driver.images.shape) if is_trained_here else 0
        if not is_trained_here:
            run.describe(own, _metadata(model, evaluator))
        # No later command can find these images again, and so none may take another test set for a change in them.
        place = {"data.dir": run_evaluation.IN_MEMORY + test.fingerprint(), "eval.examples": None}
        extras = {"eval.curves": False, "eval.corruptions": False, "eval.store_megabytes": _ALL_IMAGES_MEGABYTES}
        settings = parsing.override(own, asked | place | extras)
        results = run_evaluation.evaluate_run(run, settings, model, step, test, suite=suite, started=evaluator)
        folder = run.evaluation(results.evaluation)
        if not is_trained_here or checkpoint_choice.is_last(run, step):
            if not is_trained_here or not _has_a_commands_results(run):
                run.set_main_results(folder)
            _update_analysis(run, model, results)
        pages.write_run_page(run)
    correct, stores = folder.read_verdicts(results).correct, {}
    for column in results.columns:
        images, examples = folder.read_images(column)
        stores[column] = StoredColumn(
            images, examples, int((correct["clean"] & ~correct[column]).sum()) - len(examples)
        )
    return Evaluation(
        correct,
        AdversarialImages(driver.images, stores),
        results.warnings,
        results.forward_passes,
        results.backward_passes,
        {column: (info.norm, results.eps[info.norm]) for column, info in results.columns.items()},
    )


def _update_analysis(run: RunDirectory, model: Any, results: records.Results) -> None:
    if (analysis := run.read_analysis()) and analysis.weights_sha256 == results.weights_sha256:
        return
    if isinstance(model, nnx.Module):
        run.write_analysis(sparsity.describe(model, results.step))
    else:
        run.analysis.unlink(missing_ok=True)


def _has_a_commands_results(run: RunDirectory) -> bool:
    """Returns whether the top results.json is from a command, and so must not be replaced."""
    if (main := run.read_main_results()) is None:
        return False
    signature = run.evaluation(main.evaluation).read_signature()
    return not (signature and signature.data_dir.startswith(run_evaluation.IN_MEMORY))


def _only_holds_evaluations(run: RunDirectory) -> bool:
    settings = run.read_settings()
    has_no_network = settings.model.name == networks.OWN_MODEL and not settings.train.epochs
    return has_no_network and not checkpoint_files.saved_steps(run.checkpoints)


def _settings_of_arrays(image_size: int, asked: dict[str, Any]) -> Settings:
    untrained = {"model.name": networks.OWN_MODEL, "train.epochs": 0, "data.name": "custom", "data.augmentation": ()}
    return parsing.to_settings(untrained | {"data.image_size": image_size} | asked)


def _metadata(model: Any, evaluator: Evaluator) -> records.RunMetadata:
    return records.RunMetadata(
        class_names=[str(number) for number in range(evaluator.classes)],
        train_examples=0,
        train_data_sha256=None,
        data_notes=[],
        total_steps=0,
        parameters=any_model.count_parameters(model, evaluator.driver.images.shape, randomised=evaluator.randomised),
        versions=records.library_versions(),
        devices=devices.describe(evaluator.driver.mesh),
    )


def _step_of(run: RunDirectory, settings: Settings, model: Any, shape: tuple[int, ...]) -> int:
    """Returns the step of the checkpoint with the model's weights. It raises if none has, or the image size differs."""
    weights = modules.get_weights(model) if isinstance(model, nnx.Module) else {}
    for checkpoint in [None, *map(str, checkpoint_files.saved_steps(run.checkpoints)[:-1])]:
        stored, step = networks.read_weights(run, checkpoint)
        if weights.keys() == stored.keys() and all(np.array_equal(weights[name], stored[name]) for name in stored):
            break
    else:
        raise UserError(
            f"The run in {run} has other weights than this model, so its report would credit them with these figures.\n"
            "Pass the module that `train` or `load_model` returned, or choose another workdir."
        )
    if shape[1:3] != (settings.data.image_size,) * 2:
        raise UserError(
            f"The run in {run} is of {settings.data.image_size} px images, and these are {shape[1]}x{shape[2]}.\n"
            "Resize them, or choose another workdir."
        )
    return step
