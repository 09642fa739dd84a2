"""Classifies corrupted images, and derives the corruption benchmark's scores from the verdicts."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from arobust import data
from arobust.data.corruptions import NAMES, SEVERITIES, Corrupted
from arobust.evaluation.engine.driver import Driver
from arobust.evaluation.engine.slots import is_correct

# AlexNet's errors on ImageNet-C, in the order of NAMES. They have no meaning for other classes.
ALEXNET_ERRORS = (
    *(0.886428, 0.894468, 0.922640, 0.819880, 0.826268, 0.785948, 0.798360, 0.866816),
    *(0.826572, 0.819324, 0.564592, 0.853204, 0.646056, 0.717840, 0.606500),
)


def judge(driver: Driver, corrupted: Corrupted, name: str) -> np.ndarray:
    """Returns, by (severity, example), whether the image is classified correctly under the corruption `name`."""
    verdicts = []
    for severity in SEVERITIES:
        split = corrupted.split(name, severity)
        images = data.EvaluationImages(split, driver.images.shape[1])
        for rows in driver.batches():
            logits = driver.predict(driver.own_pixels(rows, images), examples=rows)
            verdicts.append(is_correct(logits, split.labels[rows]))
    return np.concatenate(verdicts).reshape(len(SEVERITIES), -1)


def scores(correct: Mapping[str, np.ndarray], *, on_imagenet: bool) -> dict[str, Any]:
    """Returns the accuracy for each corruption and severity, their mean, and on ImageNet the normalised mCE.

    `correct` holds what `judge` gave for each corruption. Corruptions beyond the benchmark's 15 are ignored.
    """
    accuracy = {name: correct[name].mean(axis=1) for name in NAMES}
    errors = 1 - np.mean(list(accuracy.values()), axis=1)
    return {
        "accuracy": {name: by_severity.tolist() for name, by_severity in accuracy.items()},
        "mean_accuracy": float(1 - errors.mean()),
        "mean_error": float(errors.mean()),
        **({"normalized_mce": float((errors / ALEXNET_ERRORS).mean())} if on_imagenet else {}),
    }
