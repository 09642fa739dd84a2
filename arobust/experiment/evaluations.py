"""A run's evaluations on disk. Each distinct one has its own folder, so none overwrites another."""

import functools
import hashlib
import json
import logging
import shutil
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
from jax.sharding import Mesh

from arobust import data, devices, files, modules
from arobust.data import corruptions
from arobust.errors import UserError
from arobust.evaluation import corruptions as scoring
from arobust.evaluation import fast, suites
from arobust.evaluation.api import run_suite, threat_models
from arobust.evaluation.curves import accuracy_curve
from arobust.evaluation.examiner import Examiner, full_precision
from arobust.evaluation.ledger import Storage
from arobust.evaluation.store import ImageStore
from arobust.experiment.rundir import RunDirectory
from arobust.experiment.settings import EvalSettings, Settings
from arobust.progress import progress_bar
from arobust.training import checkpoints

logger = logging.getLogger(__name__)

_SAMPLES = 6  # of each column, for the report


class EvaluationFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.settings = path / "settings.json"
        self.verdicts = path / "verdicts.npz"
        self.curves = path / "curves.npz"
        self.samples = path / "samples.npz"
        self.results = path / "results.json"
        self.progress = path / "progress"

    def corruptions(self, source: str) -> Path:
        return self.path / f"corruptions_{source.split()[0]}.npz"

    def ledger(self, column: str) -> Path:
        return self.progress / f"{column}.npz"

    def images(self, column: str) -> Path:
        return self.path / "adversarial" / f"{column}.npy"

    def examples(self, column: str) -> Path:
        return self.path / "adversarial" / f"{column}_examples.npy"


def evaluate_run(run: RunDirectory, settings: Settings, model: Any, test: data.Split) -> dict[str, Any]:
    """The results of `settings.eval` on the run's newest weights, which `model` holds."""
    facts, options = run.facts(), settings.eval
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
    def examiner() -> Examiner:
        return examine(model, test, settings)

    if folder.results.exists():
        logger.info("This evaluation is already finished: %s", folder.path)
    else:
        if folder.progress.exists():
            logger.info("Resuming the evaluation in %s", folder.path)
        folder.path.mkdir(parents=True, exist_ok=True)
        files.write_json(folder.settings, identity)
        context = {
            "evaluation": folder.path.name,
            "model": settings.model.name,
            "dataset": settings.data.name,
            "method": settings.train.method,
            "step": checkpoints.saved_steps(run.checkpoints)[-1],
            "data_notes": list(dict.fromkeys([*facts["data_notes"], *test.notes])),
        }
        found = _attack(examiner(), options, folder)
        files.write_json(folder.results, context | identity | found | environment(examiner().driver.mesh))
    results = files.read_json(folder.results)
    if options.curves and "curves" not in results:
        files.write_json(folder.results, results | {"curves": _trace_curves(examiner(), options, folder)})
        results = files.read_json(folder.results)
    if corrupted and results.get("corruptions", {}).get("source") != corrupted.source:
        scores = _score_corruptions(examiner(), corrupted, folder, settings.data.name)
        files.write_json(folder.results, results | {"corruptions": scores})
        results = files.read_json(folder.results)
    if options.curves or not any(folder.progress.glob("curve_*")):
        shutil.rmtree(folder.progress, ignore_errors=True)
    _copy_to_top(run, options, results)
    return results


def _attack(examiner: Examiner, options: EvalSettings, folder: EvaluationFolder) -> dict[str, Any]:
    def storage(column: str, columns: int) -> Storage:
        return Storage(folder.ledger(column), folder.images(column), 1e6 * options.store_megabytes / columns)

    found = run_suite(examiner, suites.find(options.suite), threat_models(options.radii), storage)
    files.write_arrays(folder.verdicts, {"label": examiner.clean.labels, **found.correct})
    stored = {}
    for column, store in found.adversarial.stores.items():
        store.commit()
        np.save(folder.examples(column), np.array(store.examples, np.int64))
        stored[column] = {"images": len(store.examples), "sha256": files.sha256(folder.images(column))}
    files.write_arrays(folder.samples, _samples(examiner, found.adversarial.stores))
    return {
        "accuracy": found.accuracy,
        "intervals": found.intervals,
        "warnings": found.warnings,
        "stored": stored,
        "forward_passes": found.forward_passes,
        "backward_passes": found.backward_passes,
    }


def _samples(examiner: Examiner, stores: dict[str, ImageStore]) -> dict[str, np.ndarray]:
    """Each column's first adversarial images with their originals, so that a report needs no data set."""
    samples: dict[str, np.ndarray] = {}
    for column, store in stores.items():
        places = np.argsort(store.examples)[: min(_SAMPLES, examiner.driver.batch_size)]
        if len(places):
            examples, images = np.array(store.examples)[places], np.stack([store[place] for place in places])
            with full_precision():
                answers = examiner.driver.predict(images).argmax(-1)
            fields = {"example": examples, "original": examiner.driver.pixels(examples)}
            fields |= {"adversarial": images, "answer": answers}
            samples |= {f"{column}.{name}": value for name, value in fields.items()}
    return samples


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
    examiner: Examiner, corrupted: corruptions.Corrupted, folder: EvaluationFolder, dataset: str
) -> dict[str, Any]:
    """The verdicts are saved after each corruption, and a stopped evaluation goes on from there."""
    path, levels = folder.corruptions(corrupted.source), len(corruptions.SEVERITIES)
    correct = files.read_arrays(path) if path.exists() else {}
    total, done = levels * len(corruptions.NAMES), levels * len(correct)
    with progress_bar(f"corruptions ({corrupted.source})", total, "set", done) as bar:
        for name in corruptions.NAMES[len(correct) :]:
            correct[name] = scoring.judge(examiner.driver, corrupted, name)
            files.write_arrays(path, correct)
            bar.update(levels)
    about = {"source": corrupted.source, "edition": corrupted.edition}
    return about | scoring.scores(correct, on_imagenet=dataset == "imagenet")


def _trace_curves(examiner: Examiner, options: EvalSettings, folder: EvaluationFolder) -> dict[str, Any]:
    curves = {
        threat.name: accuracy_curve(examiner, threat, lambda column: Storage(folder.ledger(column), None, 0))
        for threat in threat_models(options.radii)
    }
    files.write_arrays(folder.curves, {norm: curve.correct for norm, curve in curves.items()})
    method = {"suite": "fast", "suite_revision": fast.REVISION}
    return {
        norm: {"eps": curve.eps, "accuracy": curve.correct.mean(1).tolist(), **method} for norm, curve in curves.items()
    }


def _copy_to_top(run: RunDirectory, options: EvalSettings, results: dict[str, Any]) -> None:
    """If these are the results of the run's own config, on its final weights."""
    own = run.settings().eval
    if run.results.exists():
        belongs = files.read_json(run.results)["evaluation"] == results["evaluation"]
    else:
        is_own = (options.suite, options.radii, options.examples) == (own.suite, own.radii, own.examples)
        belongs = is_own and results["step"] == run.facts()["total_steps"]
    if belongs:
        files.write_json(run.results, results)


def examine(model: Any, split: data.Split, settings: Settings, *, show_progress: bool = True) -> Examiner:
    images = data.EvaluationImages(split, settings.data.image_size, settings.data.test_crop_fraction)
    return Examiner(
        model,
        images,
        split.labels,
        batch_size=settings.eval.batch_size,
        seed=settings.seed,
        mesh=devices.mesh_for(settings.data.image_size),
        show_progress=show_progress,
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
