"""Classifies corrupted images, and derives the corruption benchmark's scores from the verdicts."""

import contextlib
import itertools
from collections.abc import Generator, Mapping, Sequence
from typing import Any

import numpy as np

from arobust import data
from arobust.data import workers as input_workers
from arobust.data.corruptions import NAMES, SEVERITIES, Corrupted
from arobust.evaluation.engine.driver import Driver
from arobust.evaluation.engine.slots import is_correct
from arobust.runtime import devices

# AlexNet's errors on ImageNet-C, in the order of NAMES. They have no meaning for other classes.
ALEXNET_ERRORS = (
    *(0.886428, 0.894468, 0.922640, 0.819880, 0.826268, 0.785948, 0.798360, 0.866816),
    *(0.826572, 0.819324, 0.564592, 0.853204, 0.646056, 0.717840, 0.606500),
)


def judge(
    driver: Driver, corrupted: Corrupted, names: Sequence[str], workers: int | None = None
) -> Generator[tuple[str, np.ndarray], None, None]:
    """Yields each of the corruptions `names` with, by (severity, example), whether the image is classified correctly.

    `workers` processes read or regenerate the images. None chooses their number.
    """
    batches, size = driver.batches(), driver.images.shape[1]
    own = [devices.is_own(np.arange(len(rows)), driver.batch_size, driver.mesh) for rows in batches]
    sets, latest = list(itertools.product(names, SEVERITIES)), dict[int, data.EvaluationImages]()

    def read(index: int) -> np.ndarray:
        number, batch = divmod(index, len(batches))
        if number not in latest:
            latest.clear()
            latest[number] = data.EvaluationImages(corrupted.split(*sets[number]), size, keeps=False)
        pixels = np.zeros((len(batches[batch]), size, size, 3), np.uint8)
        pixels[own[batch]] = latest[number].as_bytes(batches[batch][own[batch]])
        return pixels

    images, on_accelerator = len(sets) * len(driver.labels), not devices.is_cpu(driver.mesh)
    count = workers or input_workers.choose_count(images, size, feeds_accelerator=on_accelerator)
    with contextlib.closing(input_workers.stream(read, range(len(sets) * len(batches)), count)) as stream:
        for name in names:
            verdicts = [
                is_correct(driver.predict(next(stream) / np.float32(255), examples=rows), driver.labels[rows])
                for _ in SEVERITIES
                for rows in batches
            ]
            yield name, np.concatenate(verdicts).reshape(len(SEVERITIES), -1)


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
