"""Runs or resumes an evaluation in a workdir, or finds it finished. Each distinct one has a folder of its own."""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from arobust import data
from arobust.adapters import output_fingerprint
from arobust.config.schema import EvalSettings
from arobust.data.corruptions import Corrupted
from arobust.evaluation.curves import accuracy_curve
from arobust.evaluation.engine.image_store import ImageStore
from arobust.evaluation.engine.progress import Storage
from arobust.evaluation.engine.stages import Column
from arobust.evaluation.evaluator import Evaluator
from arobust.evaluation.stored import corruption_scores, outdated
from arobust.evaluation.stored.subject import Subject
from arobust.evaluation.suite_runner import run_columns, threat_models
from arobust.evaluation.suites import Suite, fast
from arobust.runs import records
from arobust.runs.directory import RunDirectory
from arobust.runs.evaluation_folder import EvaluationFolder, Samples, Verdicts
from arobust.runs.provenance import Architecture, Provenance
from arobust.runs.results import RadiusCurve, Results, StoredImages
from arobust.runtime import devices, files, hosts, user_code

logger = logging.getLogger(__name__)

_SAMPLES_PER_COLUMN = 6


def evaluate(
    run: RunDirectory,
    subject: Subject,
    suite: Suite,
    options: EvalSettings,
    seed: int,
    start_evaluator: Callable[[], Evaluator],
    corrupted: Corrupted | None = None,
) -> Results:
    """Evaluates the subject as `options` say, and reuses what is stored with the same provenance.

    `start_evaluator` is called only if there is something left to compute. Every host must call this function.
    """
    columns, evaluator = (
        suite.columns_for(threat_models(options.radii), subject.classes),
        functools.cache(start_evaluator),
    )

    def open_folder() -> str:
        wanted = Provenance(
            suite=options.suite,
            suite_revision=suite.revision_for(columns, subject.classifier.shape[1:], subject.classes),
            eps=options.radii,
            seed=int(seed),
            search_precision=options.search_precision,
            weights_sha256=subject.weights_sha256,
            computation=None,
            architecture=None,
            data_dir=subject.data_dir,
            **subject.identify_images(options.examples or len(subject.test)),
        )
        return _open(run, subject, wanted).path.name

    def store(results: Results) -> Results:
        hosts.from_leader(lambda: folder.write_results(results))
        return results

    folder = run.evaluations.folder(hosts.from_leader(open_folder))
    if hosts.from_leader(folder.is_finished):
        results = records.from_leader(folder.read_results, Results)
        if subject.data_dir is not None and results.test_examples not in (None, len(subject.test)):
            results = store(records.replace(results, test_examples=len(subject.test)))  # It began on part of them.
    else:
        results = store(_attack(run, folder, subject, evaluator(), columns, options.store_megabytes))
    if options.curves and not _has_current_curves(results):
        results = store(records.replace(results, curves=_trace_curves(evaluator(), options, folder, run)))
    if corrupted:
        scores = corruption_scores.score(lambda: evaluator().driver, corrupted, folder, subject.options)
        results = results if scores == results.corruptions else store(records.replace(results, corruptions=scores))
    if hosts.is_leader():
        folder.clear_progress(keep_curves=not options.curves)
    return results


def _open(run: RunDirectory, subject: Subject, wanted: Provenance) -> EvaluationFolder:
    """Returns the folder of the evaluation with this provenance, and starts one if there is none."""
    outdated.set_aside(run, subject)  # So any that is left with these weights is of the computation as it is now.
    same = [folder for folder in run.evaluations.folders() if not wanted.differences(folder.read_provenance())]
    if not (folder := same[0] if same else outdated.bring_back(run.evaluations, subject, wanted)):
        images, with_gradients = output_fingerprint.choose_images(subject.pixels(wanted.examples)), bool(wanted.eps)
        fingerprint = output_fingerprint.take(subject.classifier, images, with_gradients)
        if subject.step:
            architecture = Architecture(*output_fingerprint.of_architecture(subject.classifier, with_gradients))
            wanted = records.replace(wanted, architecture=architecture)
        (folder := run.evaluations.free_folder(wanted)).start(wanted, fingerprint)
        return folder
    stored, name = folder.read_provenance(), folder.path.name
    logger.info(
        "%s %s", "This evaluation is already finished:" if folder.is_finished() else "Resuming the evaluation", name
    )
    if wanted.data_dir not in (None, stored.data_dir):
        folder.update(data_dir=subject.options.dir)  # The same images have moved.
    if not stored.computation and user_code.is_import_path(subject.name):
        logger.warning(
            "The evaluation %s has no record of what the network computed. If you have edited %s since, remove %s.",
            *(name, subject.name, run.shown(folder.path)),
        )
    return folder


def _attack(
    run: RunDirectory,
    folder: EvaluationFolder,
    subject: Subject,
    evaluator: Evaluator,
    columns: Sequence[Column],
    megabytes: float,
) -> Results:
    """Runs the columns, stores their verdicts and images, and returns the results for the caller to store."""

    def storage(column: Column) -> Storage:
        paths = folder.progress(column.name), folder.unsorted_images(column.name)
        return Storage(*paths, 1e6 * megabytes / len(columns), run.publish_progress)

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
        **records.as_fields(records.from_leader(folder.read_settings, Provenance)),
        evaluation=folder.path.name,
        model=subject.name,
        dataset=subject.options.name,
        method=subject.method,
        step=subject.step,
        parameters=subject.classifier.count_parameters(),
        data_notes=list(subject.notes),
        accuracy=found.accuracy,
        intervals=found.intervals,
        warnings=found.warnings,
        stored=stored,
        forward_passes=found.forward_passes,
        backward_passes=found.backward_passes,
        versions=records.library_versions(),
        devices=devices.describe(evaluator.driver.mesh),
        columns={column.name: evaluator.info(column) for column in columns},
        test_examples=len(subject.test),
        is_public=subject.test.is_official and subject.options.name in data.DATASETS,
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
        return Storage(folder.progress(column), None, 0, run.publish_progress)

    curves = {threat.name: accuracy_curve(evaluator, threat, storage) for threat in threat_models(options.radii)}
    if hosts.is_leader():
        folder.write_curves({norm: curve.correct for norm, curve in curves.items()})
    return {
        norm: RadiusCurve(curve.eps, curve.correct.mean(1).tolist(), "fast", fast.REVISION, list(curve.warnings))
        for norm, curve in curves.items()
    }
