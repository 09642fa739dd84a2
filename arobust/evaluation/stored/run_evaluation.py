"""Runs or resumes an evaluation in a workdir, or finds it finished. Each distinct one has a folder of its own."""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from arobust import data
from arobust.adapters import output_fingerprint
from arobust.attacks.threats import NormBall
from arobust.config.schema import EvalSettings
from arobust.data.corruptions import Corrupted
from arobust.evaluation.engine.image_store import ImageStore
from arobust.evaluation.engine.progress import Storage
from arobust.evaluation.engine.stages import Column
from arobust.evaluation.evaluator import Evaluator
from arobust.evaluation.results import Evaluation
from arobust.evaluation.stored import corruption_scores, outdated
from arobust.evaluation.stored.subject import Subject
from arobust.evaluation.suite_runner import run_columns, threat_models
from arobust.evaluation.suites import Suite, distance
from arobust.runs import figures, records
from arobust.runs.directory import RunDirectory
from arobust.runs.evaluation_folder import EvaluationFolder, Samples, Verdicts
from arobust.runs.provenance import Architecture, Provenance, hash_targets
from arobust.runs.results import RadiusCurve, Results, StoredImages
from arobust.runtime import files, hosts, user_code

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
    threats, evaluator = threat_models(options.radii), functools.cache(start_evaluator)
    columns, targets = suite.columns_for(threats, subject.classes), hash_targets(subject.targets)

    def open_folder() -> str:
        wanted = Provenance(
            suite=options.suite,
            suite_revision=suite.revision_for(columns, subject.classifier.shape[1:], subject.classes, bool(targets)),
            eps=options.radii,
            seed=int(seed),
            search_precision=options.search_precision,
            weights_sha256=subject.weights_sha256,
            computation=None,
            architecture=None,
            data_dir=subject.data_dir,
            targets_sha256=targets,
            test_set=subject.test_set,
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
    balls = [threat for threat in threats if isinstance(threat, NormBall)]
    if options.curves and balls and not _has_current_curves(results):
        results = store(_add_curves(run, folder, evaluator(), balls, results, options.store_megabytes))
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
    found, stored = _run_and_store(run, folder, evaluator, columns, megabytes)
    stores: dict[str, Any] = dict(found.adversarial.stores)
    samples = {name: _take_samples(evaluator, store) for name, store in stores.items()}
    if hosts.is_leader():
        folder.write_verdicts(Verdicts(evaluator.clean.labels, found.correct, evaluator.driver.required))
        folder.write_samples({name: each for name, each in samples.items() if each})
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
        devices=evaluator.driver.classifier.describe_devices(),
        columns={column.name: evaluator.info(column) for column in columns},
        curves=_store_curves(folder, found, columns) or None,
        by_class=by_class_field(found),
        worst_class=found.worst_class,
        test_examples=len(subject.test),
        is_public=subject.test.is_official and subject.options.name in data.DATASETS,
    )


def by_class_field(found: Evaluation) -> dict[str, list[float | None]]:
    """Returns the accuracies by class as JSON has them, with None for NaN."""
    return {name: [None if np.isnan(x) else float(x) for x in each] for name, each in found.by_class.items()}


def _run_and_store(
    run: RunDirectory, folder: EvaluationFolder, evaluator: Evaluator, columns: Sequence[Column], megabytes: float
) -> tuple[Evaluation, dict[str, StoredImages]]:
    """Runs the columns, and stores their witnesses."""

    def storage(column: Column) -> Storage:
        paths = folder.progress(column.name), folder.unsorted_images(column.name)
        return Storage(*paths, 1e6 * megabytes / len(columns), run.publish_progress)

    found, stored = run_columns(evaluator, columns, storage), {}
    for column in columns if hosts.is_leader() else ():
        name, store = column.name, cast(ImageStore, found.adversarial.stores[column.name])
        store.write_sorted(folder.images(name))
        folder.write_examples(name, examples := store.examples)
        if store.parameter_ends:
            folder.write_parameters(name, ((example, store.read_parameters(example)) for example in examples))
        has_none = np.isinf(found.distances[column.threat.name]) if column.is_nearest else found.correct[name]
        omitted = int((found.correct["clean"] & ~has_none).sum()) - len(examples)
        stored[name] = StoredImages(len(examples), files.sha256(folder.images(name)), omitted)
    return found, stored


def _take_samples(evaluator: Evaluator, store: ImageStore) -> Samples | None:
    """Returns a column's first adversarial images with the model's answers, or None if it has none."""

    def first_images() -> list[np.ndarray]:
        examples = store.examples[: min(_SAMPLES_PER_COLUMN, evaluator.driver.batch_size)]
        return [np.array(examples), np.stack([store[example] for example in examples])] if examples else []

    if not (first := hosts.from_leader(first_images)):
        return None
    examples, adversarial = first
    answers = evaluator.driver.predict(adversarial, examples=examples).argmax(-1)
    return Samples(examples, evaluator.driver.pixels(examples), adversarial, answers)


def _has_current_curves(results: Results) -> bool:
    """Tells whether its curves can stand. Those without distances are an earlier release's, and are never replaced."""
    curves = list((results.curves or {}).values())
    return bool(curves) and all(each.suite_revision == distance.REVISION for each in curves if each.has_distances)


def _add_curves(
    run: RunDirectory,
    folder: EvaluationFolder,
    evaluator: Evaluator,
    balls: Sequence[NormBall],
    results: Results,
    megabytes: float,
) -> Results:
    """Adds the distances and their witnesses to a finished evaluation, whose columns stay as they are."""
    columns = [column for ball in balls for column in distance.columns(ball, evaluator.classes)]
    used = hosts.from_leader(lambda: sum(folder.images(name).stat().st_size for name in results.columns) / 1e6)
    found, stored = _run_and_store(run, folder, evaluator, columns, max(megabytes - used, 0))
    return records.replace(results, curves=_store_curves(folder, found, columns), stored=results.stored | stored)


def _store_curves(folder: EvaluationFolder, found: Evaluation, columns: Sequence[Column]) -> dict[str, RadiusCurve]:
    """Stores any distances, and returns the curves that follow from them."""
    curves, verdicts = {}, {}
    for column in (column for column in columns if column.is_nearest):
        norm, radii = column.threat.name, sorted({each * column.threat.eps for each in figures.CURVE_MULTIPLES})
        verdicts[norm], median = (
            figures.surviving(found.distances[norm], radii),
            figures.median_distance(found.distances[norm]),
        )
        warnings = [text for text in found.warnings if text.startswith(f"{column.name}: ")]
        curves[norm] = RadiusCurve(
            radii, verdicts[norm].mean(1).tolist(), distance.NAME, distance.REVISION, warnings, median
        )
    if curves and hosts.is_leader():
        folder.write_curves(verdicts, found.distances)
    return curves
