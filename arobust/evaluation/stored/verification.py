"""Checks one stored evaluation against its model and test images, trusting none of its files."""

import math
from collections.abc import Iterator

import numpy as np

from arobust.attacks.threats import ABSOLUTE_SLACK, RELATIVE_SLACK
from arobust.evaluation import corruptions, curves
from arobust.evaluation.engine.driver import Driver
from arobust.evaluation.engine.slots import DECISIVE_MARGIN, is_correct
from arobust.evaluation.evaluator import Evaluator
from arobust.evaluation.results import Evaluation
from arobust.runs import records
from arobust.runs.evaluation_folder import EvaluationFolder, Samples, Verdicts
from arobust.runs.results import CorruptionScores, Results
from arobust.runtime import files

_ORDERS = {"linf": np.inf, "l2": 2, "l1": 1}


def find_problems(folder: EvaluationFolder, results: Results, evaluator: Evaluator) -> Iterator[str]:
    """Yields a phrase for each way in which the stored files contradict each other, the model or the test images."""
    started = folder.read_settings()
    changed = [name for name, value in records.as_fields(started).items() if getattr(results, name) != value]
    if changed or folder.path.name != results.evaluation or not folder.path.name.startswith(results.folder_name):
        yield f"the results' {', '.join(changed) or 'settings'} are not those that the evaluation was run with"
    verdicts = folder.read_verdicts(results)
    if not np.array_equal(verdicts.labels, evaluator.driver.labels):
        yield "the stored labels are not the test set's"
        return
    yield from _figure_problems(folder, results, verdicts)
    yield from _clean_problems(evaluator, verdicts)
    samples = folder.read_samples(results)
    for column in results.columns:
        yield from _image_problems(folder, results, column, verdicts, evaluator.driver)
        yield from _sample_problems(folder, column, samples.get(column), evaluator.driver)


def _figure_problems(folder: EvaluationFolder, results: Results, verdicts: Verdicts) -> Iterator[str]:
    """Derives each figure again from the stored verdicts."""
    derived = Evaluation(verdicts.correct, None, [], 0, 0)  # type: ignore[arg-type]
    if derived.accuracy != results.accuracy:
        yield "the accuracies are not those of the stored verdicts"
    elif not np.allclose([derived.intervals[name] for name in results.intervals], list(results.intervals.values())):
        yield "the intervals are not those of the stored verdicts"
    if any((correct & ~verdicts.correct["clean"]).any() for correct in verdicts.correct.values()):
        yield "an image that is misclassified without an attack counts as robust"
    if scores := results.corruptions:
        correct = folder.read_corruptions(scores.source)
        is_whole = all(name in correct and correct[name].shape[1:] == (results.examples,) for name in corruptions.NAMES)
        derived_scores = is_whole and corruptions.scores(correct, on_imagenet=results.dataset == "imagenet")
        if not derived_scores or scores != CorruptionScores(scores.source, scores.edition, **derived_scores):
            yield "the corruption scores are not those of the stored verdicts"
    by_norm = folder.read_curves() if results.curves else {}
    for norm, curve in (results.curves or {}).items():
        radii = sorted({multiple * results.eps.get(norm, math.nan) for multiple in curves.MULTIPLES})
        if norm not in by_norm or by_norm[norm].mean(1).tolist() != curve.accuracy:
            yield f"the {norm} curve is not that of the stored verdicts"
        elif curve.eps != radii[: len(curve.accuracy)]:
            yield f"the {norm} curve's radii are not those that it was measured at"


def _clean_problems(evaluator: Evaluator, verdicts: Verdicts) -> Iterator[str]:
    driver = evaluator.driver
    for example in np.flatnonzero(evaluator.clean.correct != verdicts.correct["clean"]):
        alone = np.array([example])
        if not _is_tie(driver.predict(driver.pixels(alone), examples=alone), verdicts.labels[alone])[0]:
            yield f"the clean verdict on image {example} does not come out again"
            return


def _image_problems(
    folder: EvaluationFolder, results: Results, column: str, verdicts: Verdicts, driver: Driver
) -> Iterator[str]:
    """Checks that a column has an image for each example that it broke, and that each one is adversarial."""
    if (entry := results.stored.get(column)) is None:
        yield f"the images of {column} are missing from the results"
        return
    images, examples = folder.read_images(column)
    broken = set(np.flatnonzero(verdicts.correct["clean"] & ~verdicts.correct[column]))
    is_listed = len(images) == len(examples) == len(set(examples) & broken) == entry.images
    if not is_listed or entry.omitted != len(broken) - entry.images:
        yield f"the images of {column} are not those of its broken examples"
        return
    norm = results.columns[column].norm
    for start in range(0, len(examples), driver.batch_size):
        points, batch = (np.array(array[start : start + driver.batch_size]) for array in (images, examples))
        # In float64 and NumPy, so that a mistake in the attacks' own geometry cannot hide itself.
        flat, logits = points.reshape(len(batch), -1).astype(float), driver.predict(points, examples=batch)
        distances = np.linalg.norm(flat - driver.pixels(batch).reshape(flat.shape), _ORDERS[norm], axis=1)
        checks = {
            "has pixels outside [0, 1]": ((flat >= 0) & (flat <= 1)).all(axis=1),
            "is outside the radius": distances <= results.eps[norm] * (1 + RELATIVE_SLACK) + ABSOLUTE_SLACK,
            "is not misclassified": ~is_correct(logits, driver.labels[batch]) | _is_tie(logits, driver.labels[batch]),
        }
        for problem, holds in checks.items():
            yield from (f"{column}, image {example} {problem}" for example in batch[~holds])
    if files.sha256(folder.images(column)) != entry.sha256:
        yield f"the images of {column} have changed since they were stored"


def _sample_problems(folder: EvaluationFolder, column: str, samples: Samples | None, driver: Driver) -> Iterator[str]:
    """Checks that the pictures in a report are the first stored images, their originals and the model's answers."""
    images, examples = folder.read_images(column)
    count = len(samples.example) if samples else 0
    if not samples or not count:
        return
    is_same = np.array_equal(samples.example, examples[:count]) and np.array_equal(samples.adversarial, images[:count])
    if not is_same or not np.allclose(samples.original, driver.pixels(samples.example), rtol=0, atol=1e-6):
        yield f"the pictures that reports show for {column} are not its stored images"
        return
    rows = np.arange(count)[:, None]
    logits = np.concatenate([driver.predict(samples.adversarial[row], examples=samples.example[row]) for row in rows])
    if not ((logits.argmax(-1) == samples.answer) | _is_tie(logits, samples.answer)).all():
        yield f"the answers that reports show for {column} are not the model's"


def _is_tie(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns whether the label and the best other class are so close that other hardware may put either one ahead."""
    own = np.arange(logits.shape[1]) == labels[:, None]
    scale = np.where(np.isfinite(logits), np.abs(logits), 0).max(1)
    return (
        np.abs(np.where(own, -np.inf, logits).max(1) - np.where(own, logits, -np.inf).max(1)) <= DECISIVE_MARGIN * scale
    )
