"""The `verify` command: a run's figures, derived again from its weights, its data and its stored images."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from arobust import data
from arobust.attacks.threats import ABSOLUTE_SLACK, RELATIVE_SLACK
from arobust.errors import UserError
from arobust.evaluation import corruptions, run_evaluation
from arobust.evaluation.engine.slots import DECISIVE_MARGIN, is_correct
from arobust.evaluation.evaluator import Evaluator
from arobust.runs.directory import EvaluationFolder, RunDirectory
from arobust.runtime import files, modules
from arobust.weights import networks

_ORDERS = {"linf": np.inf, "l2": 2, "l1": 1}


def verify(workdir: str | os.PathLike[str], overrides: Mapping[str, Any]) -> list[str]:
    """A line for each evaluation. Raises if any does not hold up."""
    run = RunDirectory(workdir)
    settings = run.settings_with(overrides, allowed=("data.dir", "eval.batch_size"))
    folders = [EvaluationFolder(path.parent) for path in sorted(run.evaluations.glob("*/results.json"))]
    if not folders:
        raise UserError(f"{run} has no finished evaluation to verify. Run `arobust eval` first.")
    model, step = networks.restore(run)
    weights, whole = modules.fingerprint(model), data.load_split(settings.data.name, settings.data.dir, "test")
    lines, problems, checked = [], [], 0
    for folder in folders:
        results, name = files.read_json(folder.results), folder.path.name
        test = whole.first(results["examples"])
        if results["weights_sha256"] != weights and results["step"] < step:
            lines.append(f"{name}: not checked, since it is of step {results['step']} and training went on.")
        elif results["weights_sha256"] != weights or results["data_sha256"] != test.fingerprint():
            problems.append(f"{name}: the weights or the test images are not those that were evaluated")
        else:
            found = list(_problems(folder, results, run_evaluation.examine(model, test, settings)))
            problems += [f"{name}: {problem}" for problem in found]
            lines += [] if found else [f"{name}: verified. {_coverage(results)}"]
            checked += 1
    if run.results.exists() and files.read_json(run.results) not in [files.read_json(f.results) for f in folders]:
        problems.append("results.json is not that of any evaluation")
    if problems or not checked:
        raise UserError(
            "\n".join(
                ["Verification failed. Restore the run's files, or evaluate it afresh.", *(problems or lines)[:6]]
            )
        )
    return lines


def _coverage(results: dict[str, Any]) -> str:
    accuracy, stored = results["accuracy"], results["stored"]
    broken = sum(round((accuracy["clean"] - accuracy[column]) * results["examples"]) for column in stored)
    kept = sum(entry["images"] for entry in stored.values())
    rest = "" if kept == broken else " The rest were over eval.store_megabytes, and could not be checked."
    return f"{kept} of {broken} adversarial images are stored, within their radius and misclassified.{rest}"


def _problems(folder: EvaluationFolder, results: dict[str, Any], evaluator: Evaluator) -> Iterator[str]:
    verdicts, driver = files.read_arrays(folder.verdicts), evaluator.driver
    labels = verdicts.pop("label")
    shares = {**verdicts, "worst_case": np.logical_and.reduce(list(verdicts.values()))}
    if {name: float(correct.mean()) for name, correct in shares.items()} != results["accuracy"]:
        yield "the accuracies are not those of the stored verdicts"
    if stored := results.get("corruptions"):
        correct = files.read_arrays(folder.corruptions(stored["source"]))
        if stored != stored | corruptions.scores(correct, on_imagenet="normalized_mce" in stored):
            yield "the corruption scores are not those of the stored verdicts"
    if not np.array_equal(labels, driver.labels):
        yield "the stored labels are not the test set's"
        return
    for example in np.flatnonzero(evaluator.clean.correct != verdicts["clean"]):
        if not _is_tie(driver.predict(driver.pixels(np.array([example]))), labels[np.array([example])])[0]:
            yield f"the clean verdict on image {example} does not come out again"
            break
    for column, entry in results["stored"].items():
        broken = verdicts["clean"] & ~verdicts[column]
        try:
            images, examples = np.load(folder.images(column), mmap_mode="r"), np.load(folder.examples(column))
        except (OSError, ValueError, EOFError):
            yield f"the images of {column} are missing or damaged"
            continue
        if not len(images) == len(examples) == len(set(examples) & set(np.flatnonzero(broken))) == entry["images"]:
            yield f"the images of {column} are not those of its broken examples"
            continue
        norm = column.rpartition("_")[2]
        yield from (
            f"{column}, {problem}"
            for problem in _image_problems(evaluator, images, examples, norm, results["eps"][norm])
        )
        if files.sha256(folder.images(column)) != entry["sha256"]:
            yield f"the images of {column} have changed since they were stored"


def _image_problems(
    evaluator: Evaluator, images: np.ndarray, examples: np.ndarray, norm: str, eps: float
) -> Iterator[str]:
    """In float64 and NumPy, sharing nothing with the attacks' own geometry."""
    driver = evaluator.driver
    for start in range(0, len(examples), driver.batch_size):
        points, batch = (np.array(array[start : start + driver.batch_size]) for array in (images, examples))
        flat, logits, labels = (
            points.reshape(len(batch), -1).astype(float),
            driver.predict(points),
            driver.labels[batch],
        )
        distances = np.linalg.norm(flat - driver.pixels(batch).reshape(flat.shape), _ORDERS[norm], axis=1)
        checks = {
            "has pixels outside [0, 1]": ((flat >= 0) & (flat <= 1)).all(axis=1),
            "is outside the radius": distances <= eps * (1 + RELATIVE_SLACK) + ABSOLUTE_SLACK,
            "is not misclassified": ~is_correct(logits, labels) | _is_tie(logits, labels),
        }
        yield from (f"image {example} {problem}" for problem, holds in checks.items() for example in batch[~holds])


def _is_tie(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Whether the label and its best rival are so close that other hardware may round either one ahead."""
    own = np.arange(logits.shape[1]) == labels[:, None]
    return np.abs(np.where(own, -np.inf, logits).max(1) - logits[own]) <= DECISIVE_MARGIN * np.abs(logits).max(1)
