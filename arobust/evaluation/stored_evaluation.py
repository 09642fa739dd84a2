"""Evaluates a run's network and stores the outcome. Each distinct evaluation has a folder of its own."""

import functools
import logging
from typing import Any

import numpy as np

from arobust import data
from arobust.adapters import any_model
from arobust.config.schema import EvalSettings, Settings
from arobust.evaluation import outdated, signature, stored_corruptions, suites
from arobust.evaluation.array_test_set import ArrayTestSet, TestSet
from arobust.evaluation.curves import accuracy_curve
from arobust.evaluation.engine.image_store import ImageStore
from arobust.evaluation.engine.ledger import Storage
from arobust.evaluation.engine.stages import Column
from arobust.evaluation.evaluator import Evaluator
from arobust.evaluation.signature import Signer
from arobust.evaluation.suite_runner import run_columns, threat_models
from arobust.evaluation.suites import fast
from arobust.runs import records
from arobust.runs.directory import RunDirectory
from arobust.runs.evaluation_folder import EvaluationFolder, Samples, Verdicts
from arobust.runs.records import ColumnFacts, EvaluationInputs, RadiusCurve, Results, StoredImages
from arobust.runtime import devices, files, hosts, user_code

logger = logging.getLogger(__name__)

IN_MEMORY = "in memory: "  # starts the `data.dir` of images that were passed to `evaluate`
_SAMPLES_PER_COLUMN = 6


def evaluate_run(
    run: RunDirectory,
    settings: Settings,
    model: Any,
    step: int,
    test: TestSet,
    *,
    suite: suites.Suite | None = None,
    started: Evaluator | None = None,
) -> Results:
    """Evaluates `model`, which holds the run's weights of `step`, as `settings.eval` says. Every host must call it.

    What is stored is reused, or resumed, if the weights, the computation, the images and the settings are the same.
    Pass `suite` and `started` (an Evaluator of these images) to reuse ones that you already have.
    """
    options, subset, suite = (
        settings.eval,
        test.first(settings.eval.examples or 0),
        suite or suites.find(settings.eval.suite),
    )
    images, classes = _pixels(subset, settings), len(hosts.from_leader(lambda: run.read_facts().class_names))
    columns = suite.columns_for(threat_models(options.radii), classes)
    corrupted = stored_corruptions.find(settings, test) if isinstance(test, data.Split) else None
    inputs = EvaluationInputs(
        suite=options.suite,
        suite_revision=suite.revision_for(columns, images.shape[1:], classes),
        eps=options.radii,
        examples=len(subset),
        seed=settings.seed,
        weights_sha256=any_model.fingerprint(model, images.shape, randomised=suite.randomised),
        data_sha256=subset.fingerprint(),
    )
    folder = run.evaluation(inputs.folder_name)
    # Started only if it is needed, which it is not for a finished evaluation.
    evaluator = functools.cache(
        lambda: started or start_evaluator(model, subset, settings, randomised=suite.randomised)
    )

    def store(results: Results) -> Results:
        hosts.from_leader(lambda: folder.write_results(results))
        return results

    if hosts.from_leader(lambda: _open(run, settings, inputs, Signer(model, randomised=suite.randomised), step, test)):
        results = records.from_leader(folder.read_results, Results)
    else:
        training_notes = hosts.from_leader(lambda: run.read_facts().data_notes)
        notes = list(dict.fromkeys([*training_notes, *test.warnings]))
        results = store(_attack(evaluator(), columns, settings, run, inputs, step, notes))
    if options.curves and not _has_current_curves(results):
        results = store(records.replace(results, curves=_trace_curves(evaluator(), options, folder, run)))
    if corrupted:
        scores = stored_corruptions.score(lambda: evaluator().driver, corrupted, folder, settings.data)
        results = results if scores == results.corruptions else store(records.replace(results, corruptions=scores))
    if hosts.is_leader():
        folder.clear_progress(keep_curves=not options.curves)
        _update_main_results(run, settings, results)
    return results


def start_evaluator(
    model: Any, split: TestSet, settings: Settings, *, randomised: bool = False, show_progress: bool = True
) -> Evaluator:
    """Returns an evaluator of the split's images, resized as the settings say, on the devices of all hosts."""
    return Evaluator.start(
        model,
        _pixels(split, settings),
        split.labels,
        batch_size=settings.eval.batch_size,
        seed=settings.seed,
        mesh=devices.mesh_for(settings.data.image_size),
        show_progress=show_progress,
        saves_on_stop=True,
        randomised=randomised,
        search_precision=settings.eval.search_precision,
    )


def _pixels(test: TestSet, settings: Settings) -> Any:
    if isinstance(test, ArrayTestSet):
        return test.images
    return data.EvaluationImages(test, settings.data.image_size, settings.data.test_crop_fraction)


def _open(
    run: RunDirectory, settings: Settings, inputs: EvaluationInputs, signer: Signer, step: int, test: TestSet
) -> bool:
    """Sets outdated evaluations aside, starts this one's folder if it is new, and returns whether it is finished."""
    folder, options = run.evaluation(inputs.folder_name), settings.data
    outdated.review(run, inputs, step, signer, test, options.dir)
    if not (folder.is_started() or folder.is_finished()):
        subset = test.first(inputs.examples)
        images = signature.choose_images(_pixels(subset, settings))
        signed = signer.sign(images, with_gradients=bool(inputs.eps))
        folder.start(inputs, signed._replace(data_dir=options.dir, data_sha256=subset.full_fingerprint()))
        return False
    state = "This evaluation is already finished:" if folder.is_finished() else "Resuming the evaluation"
    logger.info("%s %s", state, inputs.folder_name)
    stored = folder.read_signature()
    if stored and stored.data_dir != options.dir and not options.dir.startswith(IN_MEMORY):
        folder.write_signature(stored._replace(data_dir=options.dir))
    elif not stored and user_code.is_import_path(settings.model.name):
        logger.warning(
            "The evaluation %s has no record of what the network computed. If you have edited %s since, remove %s.",
            *(inputs.folder_name, settings.model.name, run.shown(folder.path)),
        )
    return folder.is_finished()


def _attack(
    evaluator: Evaluator,
    columns: list[Column],
    settings: Settings,
    run: RunDirectory,
    inputs: EvaluationInputs,
    step: int,
    notes: list[str],
) -> Results:
    """Runs the suite, stores its verdicts and images, and returns the results for the caller to store."""
    folder = run.evaluation(inputs.folder_name)

    def storage(column: Column) -> Storage:
        paths = folder.ledger(column.name), folder.unsorted_images(column.name)
        return Storage(*paths, 1e6 * settings.eval.store_megabytes / len(columns), run.publish_progress)

    found = run_columns(evaluator, columns, storage)
    stores: dict[str, Any] = dict(found.adversarial.stores)
    samples = {name: _take_samples(evaluator, store) for name, store in stores.items()}
    stored = {}
    if hosts.is_leader():
        folder.write_verdicts(Verdicts(evaluator.clean.labels, found.correct))
        folder.write_samples({name: each for name, each in samples.items() if each})
        for name, store in stores.items():
            examples = store.sorted_copy(folder.images(name)).examples
            folder.write_examples(name, examples)
            broken = int((found.correct["clean"] & ~found.correct[name]).sum())
            stored[name] = StoredImages(len(examples), files.sha256(folder.images(name)), broken - len(examples))
    return Results(
        **records.as_fields(inputs),
        evaluation=inputs.folder_name,
        model=settings.model.name,
        dataset=settings.data.name,
        method=records.training_method(settings.train),
        step=step,
        data_notes=notes,
        accuracy=found.accuracy,
        intervals=found.intervals,
        warnings=found.warnings,
        stored=stored,
        forward_passes=found.forward_passes,
        backward_passes=found.backward_passes,
        versions=records.library_versions(),
        devices=devices.describe(evaluator.driver.mesh),
        columns={column.name: ColumnFacts(column.attack, column.threat.name) for column in columns},
    )


def _take_samples(evaluator: Evaluator, store: ImageStore) -> Samples | None:
    """Returns a column's first adversarial images with the model's answers, or None if it has none."""

    def first_images() -> list[np.ndarray]:
        places = np.argsort(store.examples)[: min(_SAMPLES_PER_COLUMN, evaluator.driver.batch_size)]
        return [np.array(store.examples)[places], np.stack([store[place] for place in places])] if len(places) else []

    if not (first := hosts.from_leader(first_images)):
        return None
    examples, adversarial = first
    answers = evaluator.driver.predict(adversarial, examples=examples).argmax(-1)
    return Samples(examples, evaluator.driver.pixels(examples), adversarial, answers)


def _has_current_curves(results: Results) -> bool:
    return results.curves is not None and all(each.suite_revision == fast.REVISION for each in results.curves.values())


def _trace_curves(
    evaluator: Evaluator, options: EvalSettings, folder: EvaluationFolder, run: RunDirectory
) -> dict[str, RadiusCurve]:
    def storage(column: str) -> Storage:
        return Storage(folder.ledger(column), None, 0, run.publish_progress)

    curves = {threat.name: accuracy_curve(evaluator, threat, storage) for threat in threat_models(options.radii)}
    if hosts.is_leader():
        folder.write_curves({norm: curve.correct for norm, curve in curves.items()})
    return {
        norm: RadiusCurve(curve.eps, curve.correct.mean(1).tolist(), "fast", fast.REVISION, list(curve.warnings))
        for norm, curve in curves.items()
    }


def _update_main_results(run: RunDirectory, settings: Settings, results: Results) -> None:
    """Copies the results to the top results.json if they match the run's stored `eval` section, last step and data."""
    own, final_step, main = run.read_settings(), run.read_facts().total_steps, run.read_main_results()

    def answers_the_config(each: Results) -> bool:
        return (each.suite, each.eps, each.step) == (own.eval.suite, own.eval.radii, final_step)

    is_own = answers_the_config(results) and settings.eval.examples == own.eval.examples
    # Another data.dir may hold the same images, moved, or another test set. So it replaces no results.
    if is_own and not settings.data.dir.startswith(IN_MEMORY) and (main is None or settings.data.dir == own.data.dir):
        run.set_main_results(run.evaluation(results.evaluation))
    elif main is not None and main.evaluation == results.evaluation:
        run.set_main_results(run.evaluation(results.evaluation))  # It may have gained curves or corruptions.
    elif main is None and run.has_main_results():
        finished = [folder.read_results() for folder in run.evaluations() if folder.is_finished()]
        fitting = [
            each for each in finished if answers_the_config(each) and each.examples <= (own.eval.examples or 1e18)
        ]
        best = max(fitting, key=lambda each: (each.examples, each.suite_revision), default=None)
        run.set_main_results(run.evaluation(best.evaluation) if best else None)
