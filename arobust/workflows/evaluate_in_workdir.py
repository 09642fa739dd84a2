"""Does what `evaluate(workdir=...)` adds: stores the evaluation, and writes its report."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
from flax import nnx

from arobust.adapters import modules
from arobust.analysis import sparsity
from arobust.config.schema import DataSettings, EvalSettings, Radii, Settings
from arobust.errors import UserError
from arobust.evaluation.evaluator import Evaluator
from arobust.evaluation.results import AdversarialImages, Evaluation, StoredColumn
from arobust.evaluation.stored import run_evaluation
from arobust.evaluation.stored.array_test_set import ArrayTestSet
from arobust.evaluation.stored.subject import Subject
from arobust.evaluation.suites import Suite
from arobust.report.render import pages
from arobust.runs import checkpoint_choice, checkpoint_files, trust
from arobust.runs.directory import RunDirectory
from arobust.runs.results import Results
from arobust.runtime import hosts
from arobust.weights import networks
from arobust.workflows.job import subject_of


def evaluate_in_workdir(
    workdir: str | os.PathLike[str],
    evaluator: Evaluator,
    suite: Suite,
    eps: dict[str, float],
    as_given: Callable[[np.ndarray], Any],
) -> Evaluation:
    """Runs or resumes the evaluation. `workdir` may be new, an earlier call's, or the run that trained the model."""
    if hosts.count() > 1:
        raise UserError("evaluate(workdir=...) works in a single process. Leave `workdir` out, or use `arobust eval`.")
    asked: dict[str, Any] = {"suite": suite.name, "norms": tuple(eps), "eps": Radii(**eps)}
    asked["search_precision"] = "highest" if evaluator.driver.classifier.searches_at_highest else "default"
    options = EvalSettings(**asked, store_megabytes=np.inf)  # `Evaluation.adversarial` promises every image.
    with RunDirectory.open_to_write(workdir) as run:
        if not run.is_started():
            run.check_free(for_training=False)
        with run.locked():
            subject = _subject(run, evaluator)
            subject.targets, subject.batch = evaluator.driver.required, evaluator.driver.classifier.ends.batch
            if run.is_started():
                trust.remember(run.read_settings(), suite.name)
            results = run_evaluation.evaluate(run, subject, suite, options, evaluator.driver.seed, lambda: evaluator)
            folder, main = run.evaluations.folder(results.evaluation), run.evaluations.read_main()
            if checkpoint_choice.is_last(run, subject.step):
                # A command's choice of images and radii stays.
                run.evaluations.lead_with(results if main is None or main.data_dir is None else main)
                _update_analysis(run, subject.model, results)
            pages.write_run_page(run)
        stores = {
            name: StoredColumn(*folder.read_images(name), results.stored[name].omitted) for name in results.columns
        }
        labels, correct, _, distances = folder.read_verdicts(results)
    adversarial = AdversarialImages(evaluator.driver.images, stores, as_given, correct)
    distances = {info.norm: distances[info.norm] for info in results.columns.values() if info.is_nearest}
    about = distances, labels, evaluator.classes, results.columns, results.eps
    return Evaluation(correct, adversarial, results.warnings, results.forward_passes, results.backward_passes, *about)


def _subject(run: RunDirectory, evaluator: Evaluator) -> Subject:
    classifier, test = evaluator.driver.classifier, ArrayTestSet(evaluator.driver.images, evaluator.driver.labels)
    model, shape = classifier.storable(classifier.model), test.images.shape
    if not run.is_started():
        options = DataSettings("custom", image_size=shape[1])
        return Subject(model, test, options, evaluator.classes, classifier.randomised)
    settings = run.read_settings()
    return subject_of(run, settings, model, _step_of(run, settings, model, shape), test, classifier.randomised)


def _update_analysis(run: RunDirectory, model: Any, results: Results) -> None:
    if (analysis := run.read_analysis()) and analysis.weights_sha256 == results.weights_sha256:
        return
    if isinstance(model, nnx.Module):
        run.write_analysis(sparsity.describe(model, results.step))
    else:
        run.analysis.unlink(missing_ok=True)


def _step_of(run: RunDirectory, settings: Settings, model: Any, shape: tuple[int, ...]) -> int:
    """Returns the step of the checkpoint with the model's weights. It raises if none has, or the image size differs."""
    weights = modules.get_weights(model) if isinstance(model, nnx.Module) else {}
    for checkpoint in [*map(str, checkpoint_files.saved_steps(run.checkpoints)[::-1])] or ["last"]:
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
