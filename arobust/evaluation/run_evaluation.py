"""A run's evaluations on disk. Each distinct one has its own folder, so none overwrites another."""

import functools
import hashlib
import json
import logging
import shutil
from collections.abc import Sequence
from importlib import metadata
from typing import Any

import numpy as np
from jax.sharding import Mesh

from arobust import data
from arobust.config.schema import EvalSettings, Settings
from arobust.data import corruptions
from arobust.errors import UserError
from arobust.evaluation import corruptions as scoring
from arobust.evaluation import suites
from arobust.evaluation.api import run_columns, threat_models
from arobust.evaluation.curves import accuracy_curve
from arobust.evaluation.engine.image_store import ImageStore
from arobust.evaluation.engine.ledger import Storage
from arobust.evaluation.evaluator import Evaluator
from arobust.evaluation.suites import fast
from arobust.runs.directory import EvaluationFolder, RunDirectory
from arobust.runtime import devices, files, hosts, modules
from arobust.runtime.progress import progress_bar

logger = logging.getLogger(__name__)

_SAMPLES = 6  # of each column, for the report


def evaluate_run(run: RunDirectory, settings: Settings, model: Any, step: int, test: data.Split) -> dict[str, Any]:
    """The results of `settings.eval` on the weights of that step, which `model` holds. All hosts take part."""
    facts, options = hosts.from_leader(run.facts), settings.eval
    check_classes(test, facts["class_names"])
    corrupted, test = find_corruptions(settings, test), test.first(options.examples or 0)
    identity = {
        "suite": options.suite,
        "suite_revision": suites.find(options.suite).revision,
        "eps": options.radii,
        "examples": len(test),
        "seed": settings.seed,
        "weights_sha256": modules.fingerprint(model),
        "data_sha256": test.fingerprint(),
    }
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
    folder = EvaluationFolder(run.evaluations / f"{options.suite}-{digest[:10]}")

    @functools.cache
    def evaluator() -> Evaluator:
        return examine(model, test, settings)

    def store(results: dict[str, Any]) -> dict[str, Any]:
        hosts.from_leader(lambda: files.write_json(folder.results, results))
        return hosts.from_leader(lambda: files.read_json(folder.results))

    results = hosts.from_leader(lambda: _open(folder, identity))
    if results is None:
        context = {
            "evaluation": folder.path.name,
            "model": settings.model.name,
            "dataset": settings.data.name,
            "method": settings.train.method,
            "step": step,
            "data_notes": list(dict.fromkeys([*facts["data_notes"], *test.notes])),
        }
        found = _attack(evaluator(), options, folder, run)
        results = store(context | identity | found | environment(evaluator().driver.mesh))
    if options.curves and "curves" not in results:
        results = store(results | {"curves": _trace_curves(evaluator(), options, folder, run)})
    if corrupted and results.get("corruptions", {}).get("source") != corrupted.source:
        scores = _score_corruptions(evaluator(), corrupted, folder, settings.data.name)
        results = store(results | {"corruptions": scores})
    if hosts.is_leader():
        if options.curves or not any(folder.progress.glob("curve_*")):
            shutil.rmtree(folder.progress, ignore_errors=True)
        _copy_to_top(run, options, results)
    return results


def _open(folder: EvaluationFolder, identity: dict[str, Any]) -> dict[str, Any] | None:
    """Its results, if it is finished."""
    if folder.results.exists():
        logger.info("This evaluation is already finished: %s", folder.path.name)
        return files.read_json(folder.results)
    if folder.settings.exists():
        files.read_json(folder.settings)  # whose format version is also that of the progress
        logger.info("Resuming the evaluation %s", folder.path.name)
    folder.path.mkdir(parents=True, exist_ok=True)
    files.write_json(folder.settings, identity)
    return None


def _attack(evaluator: Evaluator, options: EvalSettings, folder: EvaluationFolder, run: RunDirectory) -> dict[str, Any]:
    columns = suites.find(options.suite).columns_for(threat_models(options.radii), evaluator.classes)

    def storage(column: Any) -> Storage:
        most_bytes = 1e6 * options.store_megabytes / len(columns)
        return Storage(
            folder.ledger(column.name), folder.unsorted_images(column.name), most_bytes, run.publish_progress
        )

    found = run_columns(evaluator, columns, storage)
    stores, stored = found.adversarial.stores, {}
    samples: dict[str, np.ndarray] = {}
    for column, store in stores.items():
        first = hosts.from_leader(functools.partial(_first_images, store, min(_SAMPLES, evaluator.driver.batch_size)))
        samples |= {f"{column}.{name}": value for name, value in _describe_samples(evaluator, first).items()}
    if hosts.is_leader():
        files.write_arrays(folder.verdicts, {"label": evaluator.clean.labels, **found.correct})
        files.write_arrays(folder.samples, samples)
        for column, store in stores.items():
            examples = store.sorted_copy(folder.images(column)).examples
            np.save(folder.examples(column), np.array(examples, np.int64))
            stored[column] = {"images": len(examples), "sha256": files.sha256(folder.images(column))}
    return {
        "accuracy": found.accuracy,
        "intervals": found.intervals,
        "warnings": found.warnings,
        "stored": stored,
        "forward_passes": found.forward_passes,
        "backward_passes": found.backward_passes,
    }


def _first_images(store: ImageStore, count: int) -> dict[str, np.ndarray]:
    places = np.argsort(store.examples)[:count]
    if not len(places):
        return {}
    return {"example": np.array(store.examples)[places], "adversarial": np.stack([store[place] for place in places])}


def _describe_samples(evaluator: Evaluator, first: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Adds the originals and the model's answers, so that a report needs no data set."""
    if not first:
        return {}
    answers = evaluator.driver.predict(first["adversarial"]).argmax(-1)
    return first | {"original": evaluator.driver.pixels(first["example"]), "answer": answers}


def find_corruptions(settings: Settings, test: data.Split) -> corruptions.Corrupted | None:
    if not settings.eval.corruptions:
        return None
    return corruptions.find(
        settings.data.name,
        test.first(settings.eval.examples or 0),
        directory=settings.eval.corruptions_dir,
        data_dir=settings.data.dir,
        image_size=settings.data.image_size,
        crop_fraction=settings.data.test_crop_fraction,
        seed=settings.seed,
    )


def _score_corruptions(
    evaluator: Evaluator, corrupted: corruptions.Corrupted, folder: EvaluationFolder, dataset: str
) -> dict[str, Any]:
    """The verdicts are saved after each corruption, and a stopped evaluation goes on from there."""
    path, levels = folder.corruptions(corrupted.source), len(corruptions.SEVERITIES)
    correct = hosts.from_leader(lambda: files.read_arrays(path) if path.exists() else {})
    total, done = levels * len(corruptions.NAMES), levels * len(correct)
    with progress_bar(f"corruptions ({corrupted.source})", total, "set", done) as bar:
        for name in corruptions.NAMES[len(correct) :]:
            correct[name] = scoring.judge(evaluator.driver, corrupted, name)
            hosts.from_leader(lambda: files.write_arrays(path, correct))
            bar.update(levels)
    about = {"source": corrupted.source, "edition": corrupted.edition}
    return about | scoring.scores(correct, on_imagenet=dataset == "imagenet")


def _trace_curves(
    evaluator: Evaluator, options: EvalSettings, folder: EvaluationFolder, run: RunDirectory
) -> dict[str, Any]:
    def storage(column: str) -> Storage:
        return Storage(folder.ledger(column), None, 0, run.publish_progress)

    curves = {threat.name: accuracy_curve(evaluator, threat, storage) for threat in threat_models(options.radii)}
    if hosts.is_leader():
        files.write_arrays(folder.curves, {norm: curve.correct for norm, curve in curves.items()})
    method = {"suite": "fast", "suite_revision": fast.REVISION}
    return {
        norm: {"eps": curve.eps, "accuracy": curve.correct.mean(1).tolist(), **method} for norm, curve in curves.items()
    }


def _copy_to_top(run: RunDirectory, options: EvalSettings, results: dict[str, Any]) -> None:
    """If these are the results of the run's own config, on its final weights."""
    own = run.settings().eval
    top = files.read_json(run.results) if run.results.exists() else {}
    # The final weights change only if their checkpoint was damaged, and was trained again on other hardware.
    if top.get("weights_sha256") == results["weights_sha256"]:
        belongs = top["evaluation"] == results["evaluation"]
    else:
        is_own = (options.suite, options.radii, options.examples) == (own.suite, own.radii, own.examples)
        belongs = is_own and results["step"] == run.facts()["total_steps"]
    if belongs:
        files.write_json(run.results, results)


def examine(model: Any, split: data.Split, settings: Settings, *, show_progress: bool = True) -> Evaluator:
    images = data.EvaluationImages(split, settings.data.image_size, settings.data.test_crop_fraction)
    return Evaluator.start(
        model,
        images,
        split.labels,
        batch_size=settings.eval.batch_size,
        seed=settings.seed,
        mesh=devices.mesh_for(settings.data.image_size),
        show_progress=show_progress,
        saves_on_stop=True,
    )


def check_classes(test: data.Split, trained_on: Sequence[str]) -> None:
    if list(test.class_names) != list(trained_on):
        raise UserError(
            f"The test set's class names ({_some(test.class_names)}) are not those of the training set "
            f"({_some(trained_on)}).\nCheck data.dir."
        )


def environment(mesh: Mesh) -> dict[str, Any]:
    versions = {}
    for name in ("arobust", "jax", "jaxlib", "flax", "optax", "numpy"):
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            versions[name] = "not installed"
    return {"versions": versions, "devices": devices.describe(mesh)}


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:4]) + (f", ...: {len(names)} in all" if len(names) > 4 else "")
