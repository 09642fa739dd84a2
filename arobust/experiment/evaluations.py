"""A run's evaluations on disk. Each distinct one has its own folder, so none overwrites another."""

import hashlib
import io
import json
import logging
from collections.abc import Sequence
from importlib import metadata
from typing import Any

import numpy as np
from flax import nnx

from arobust import data, devices, files, modules
from arobust.errors import UserError
from arobust.evaluation import suites
from arobust.evaluation.api import run_suite
from arobust.experiment.rundir import RunDirectory
from arobust.experiment.settings import Settings
from arobust.training import checkpoints

logger = logging.getLogger(__name__)


def evaluate_run(run: RunDirectory, settings: Settings, model: nnx.Module, test: data.Split) -> dict[str, Any]:
    """The results of `settings.eval` on the run's newest weights, which `model` holds."""
    facts, options = run.facts(), settings.eval
    check_classes(test, facts["class_names"])
    test = test.first(options.examples or 0)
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
    folder = run.evaluations / f"{options.suite}-{digest[:10]}"
    if (folder / "results.json").exists():
        logger.info("This evaluation is already finished: %s", folder)
    else:
        folder.mkdir(parents=True, exist_ok=True)
        files.write_json(folder / "settings.json", identity)
        images = unaugmented(test, settings)
        found = run_suite(
            *(model, images, test.labels),
            eps=options.radii,
            suite=options.suite,
            batch_size=options.batch_size,
            seed=settings.seed,
        )
        verdicts = io.BytesIO()
        np.savez_compressed(verdicts, allow_pickle=False, label=test.labels, **found.correct)
        files.write_atomically(folder / "verdicts.npz", verdicts.getvalue())
        results = {
            "evaluation": folder.name,
            "model": settings.model.name,
            "dataset": settings.data.name,
            "method": settings.train.method,
            "step": checkpoints.saved_steps(run.checkpoints)[-1],
            **identity,
            "accuracy": found.accuracy,
            "intervals": found.intervals,
            "warnings": found.warnings,
            "data_notes": list(dict.fromkeys([*facts["data_notes"], *test.notes])),
            "forward_passes": found.forward_passes,
            "backward_passes": found.backward_passes,
            **environment(),
        }
        files.write_json(folder / "results.json", results)

    results, own = files.read_json(folder / "results.json"), run.settings().eval
    is_own = (options.suite, options.radii, options.examples) == (own.suite, own.radii, own.examples)
    if is_own and results["step"] == facts["total_steps"] and not run.results.exists():
        files.write_json(run.results, results)
    return results


def unaugmented(split: data.Split, settings: Settings) -> data.EvaluationImages:
    return data.EvaluationImages(split, settings.data.image_size, settings.data.test_crop_fraction)


def check_classes(test: data.Split, trained_on: Sequence[str]) -> None:
    if list(test.class_names) != list(trained_on):
        raise UserError(
            f"The test set's class names ({_some(test.class_names)}) are not those of the training set "
            f"({_some(trained_on)}).\nCheck data.dir."
        )


def environment() -> dict[str, Any]:
    versions = {}
    for name in ("arobust", "jax", "jaxlib", "flax", "optax", "numpy"):
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            versions[name] = "not installed"
    return {"versions": versions, "devices": devices.describe(devices.data_mesh())}


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:4]) + (f", ...: {len(names)} in all" if len(names) > 4 else "")
