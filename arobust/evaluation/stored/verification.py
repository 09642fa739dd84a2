"""Checks one stored evaluation against its model and test images, trusting none of its files."""

import math
from collections.abc import Iterator

import numpy as np

from arobust.attacks.threats import THREATS, NormBall, ParametricThreat
from arobust.attacks.threats.base import with_slack
from arobust.evaluation import corruptions
from arobust.evaluation.engine.driver import Driver
from arobust.evaluation.engine.slots import DECISIVE_MARGIN, is_correct
from arobust.evaluation.evaluator import Evaluator
from arobust.evaluation.results import Evaluation
from arobust.evaluation.stored.run_evaluation import by_class_field
from arobust.evaluation.suites import distance
from arobust.runs import figures, records
from arobust.runs.evaluation_folder import EvaluationFolder, Samples, Verdicts
from arobust.runs.provenance import hash_targets
from arobust.runs.results import CorruptionScores, Results
from arobust.runtime import files

_RENDERING_ERROR = 1e-4  # the most that float32 adds to a pixel value, away from where a colour is undefined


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
    if hash_targets(verdicts.targets) != results.targets_sha256:
        yield "the stored target classes are not those that the evaluation was run with"
    yield from _figure_problems(folder, results, verdicts, evaluator.classes)
    yield from _curve_problems(folder, results, verdicts)
    yield from _clean_problems(evaluator, verdicts)
    samples = folder.read_samples(results)
    for column, info in results.columns.items():
        if not info.is_nearest:
            radii = np.where(verdicts.correct[column], np.inf, results.eps[info.norm])
            yield from _image_problems(folder, results, column, info.norm, radii, verdicts, evaluator.driver)
        yield from _sample_problems(folder, column, samples.get(column), evaluator.driver)
    for norm, radii in verdicts.distances.items():
        yield from _image_problems(folder, results, f"{distance.NAME}_{norm}", norm, radii, verdicts, evaluator.driver)


def _figure_problems(folder: EvaluationFolder, results: Results, verdicts: Verdicts, classes: int) -> Iterator[str]:
    """Derives each figure again from the stored verdicts."""
    derived = Evaluation(verdicts.correct, None, [], 0, 0, {}, verdicts.labels, classes)  # type: ignore[arg-type]
    if derived.accuracy != results.accuracy:
        yield "the accuracies are not those of the stored verdicts"
    elif not np.allclose([derived.intervals[name] for name in results.intervals], list(results.intervals.values())):
        yield "the intervals are not those of the stored verdicts"
    elif (results.by_class, results.worst_class) not in ((None, None), (by_class_field(derived), derived.worst_class)):
        yield "the accuracies by class are not those of the stored verdicts"
    if any((correct & ~verdicts.correct["clean"]).any() for correct in verdicts.correct.values()):
        yield "an image that is misclassified without an attack counts as robust"
    if scores := results.corruptions:
        correct = folder.read_corruptions(scores.source)
        is_whole = all(name in correct and correct[name].shape[1:] == (results.examples,) for name in corruptions.NAMES)
        derived_scores = is_whole and corruptions.scores(correct, on_imagenet=results.dataset == "imagenet")
        if not derived_scores or scores != CorruptionScores(scores.source, scores.edition, **derived_scores):
            yield "the corruption scores are not those of the stored verdicts"


def _curve_problems(folder: EvaluationFolder, results: Results, verdicts: Verdicts) -> Iterator[str]:
    by_norm = folder.read_curves() if results.curves else {}
    for norm, curve in (results.curves or {}).items():
        radii = sorted({multiple * results.eps.get(norm, math.nan) for multiple in figures.CURVE_MULTIPLES})
        if norm not in by_norm or by_norm[norm].mean(1).tolist() != curve.accuracy:
            yield f"the {norm} curve is not that of the stored verdicts"
        elif curve.eps != radii[: len(curve.accuracy)]:
            yield f"the {norm} curve's radii are not those that it was measured at"
        elif (distances := verdicts.distances.get(norm)) is not None:
            follows = np.array_equal(by_norm[norm], figures.surviving(distances, curve.eps))
            follows &= np.array_equal(distances > 0, verdicts.correct["clean"])
            if not follows or curve.median != figures.median_distance(distances):
                yield f"the {norm} curve is not that of the stored distances"
    for column, info in results.columns.items():
        survives = verdicts.distances.get(info.norm, np.zeros(0)) > results.eps[info.norm]
        if info.is_nearest and not np.array_equal(verdicts.correct[column], survives):
            yield f"the verdicts of {column} are not those of the stored distances"


def _clean_problems(evaluator: Evaluator, verdicts: Verdicts) -> Iterator[str]:
    driver = evaluator.driver
    for example in np.flatnonzero(evaluator.clean.correct != verdicts.correct["clean"]):
        alone = np.array([example])
        if not _is_tie(driver.predict(driver.pixels(alone), examples=alone), verdicts.labels[alone])[0]:
            yield f"the clean verdict on image {example} does not come out again"
            return


def _image_problems(
    folder: EvaluationFolder,
    results: Results,
    column: str,
    norm: str,
    radii: np.ndarray,
    verdicts: Verdicts,
    driver: Driver,
) -> Iterator[str]:
    """Checks that each correct example with a finite entry in `radii` has an adversarial image within that radius."""
    if (entry := results.stored.get(column)) is None:
        yield f"the images of {column} are missing from the results"
        return
    images, examples = folder.read_images(column)
    broken = set(np.flatnonzero(verdicts.correct["clean"] & np.isfinite(radii)))
    is_listed = len(images) == len(examples) == len(set(examples) & broken) == entry.images
    if not is_listed or entry.omitted != len(broken) - entry.images:
        yield f"the images of {column} are not those of its broken examples"
        return
    for start in range(0, len(examples), driver.batch_size):
        points, batch = (np.array(array[start : start + driver.batch_size]) for array in (images, examples))
        originals, threat = driver.pixels(batch), THREATS[norm](results.eps[norm])
        checks = {"has pixels outside [0, 1]": ((points >= 0) & (points <= 1)).all(axis=(1, 2, 3))}
        if isinstance(threat, NormBall):
            sizes = np.array(list(map(threat.measure, points, originals)))
            checks["is outside the radius"] = sizes <= with_slack(radii[batch])
        else:
            checks |= _rendering_checks(threat, folder.read_parameters(column, batch), points, batch, driver)
        checks["is not misclassified" + " as its target" * bool(results.targets_sha256)] = _breaks(
            driver, points, batch
        )
        for problem, holds in checks.items():
            yield from (f"{column}, image {example} {problem}" for example in batch[~holds])
    if files.sha256(folder.images(column)) != entry.sha256:
        yield f"the images of {column} have changed since they were stored"


def _rendering_checks(
    threat: ParametricThreat, parameters: list[np.ndarray], points: np.ndarray, examples: np.ndarray, driver: Driver
) -> dict[str, np.ndarray]:
    """Checks that each point's parameters are within their limits, and give that point."""
    shape = points.shape[1:]
    allowed = np.array([each.shape == threat.limits(shape).shape and threat.allows(each, shape) for each in parameters])
    if not allowed.all():
        return {"has parameters outside their limits": allowed}
    originals = driver.pixels(examples).astype(float)
    redrawn = np.array(
        [threat.redraw(each.astype(float), image) for each, image in zip(parameters, originals, strict=True)]
    )
    share_off = (np.abs(redrawn - points) > _RENDERING_ERROR).mean(axis=(1, 2, 3))
    is_same = share_off == 0
    if not is_same.all():  # Rounding can change a few values by much. Then the exact image must be adversarial too.
        is_same |= (share_off < 0.01) & _breaks(driver, redrawn.astype(np.float32), examples)
    return {"is not the one that its parameters give": is_same}


def _breaks(driver: Driver, points: np.ndarray, examples: np.ndarray) -> np.ndarray:
    logits, labels = driver.predict(points, examples=examples), driver.labels[examples]
    if driver.required is None:
        return ~is_correct(logits, labels) | _is_tie(logits, labels)
    return is_correct(logits, driver.required[examples]) | _is_tie(logits, driver.required[examples])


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
