"""Measures transfer: attacks each network, and has every network classify the attacked images.

The attack takes all of its steps. One that stops at its first success leaves images on the source's decision boundary,
where they hardly fool another network.
"""

import hashlib
import logging
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from arobust.adapters import output_fingerprint
from arobust.attacks.projected_gradient import MomentumFgsm
from arobust.attacks.threats import Linf
from arobust.errors import DamagedError
from arobust.evaluation.engine.driver import Driver
from arobust.evaluation.engine.slots import is_correct
from arobust.evaluation.engine.stages import Stage
from arobust.runs.results import Transfer
from arobust.runtime import files
from arobust.runtime.progress import progress_bar

logger = logging.getLogger(__name__)

STEPS, RELATIVE_STEP_SIZE = 10, 1 / 4  # 2/255 at the usual 8/255


def measure(drivers: Mapping[str, Driver], eps: float, data_sha256: str, progress: Path) -> Transfer:
    """Returns the verdicts of every pair. Each is kept in the folder `progress`, under a hash of all that made it."""
    ids = {name: _network_id(driver, progress) for name, driver in drivers.items()}
    verdicts, faulty = [], []
    for source, driver in drivers.items():
        made_from = {name: f"{data_sha256} {eps!r} {ids[source]} {ids[name]}" for name in drivers}
        paths = {
            name: progress / f"{hashlib.sha256(text.encode()).hexdigest()[:24]}.npz" for name, text in made_from.items()
        }
        cells = {name: _read(path) for name, path in paths.items()}
        if missing := [name for name, cell in cells.items() if not cell]:
            images, has_gradient = _attacked(source, driver, eps)
            for name in missing:
                cells[name] = {"correct": classify(drivers[name], images), "has_gradient": has_gradient}
                files.write_arrays(paths[name], cells[name])
        else:
            logger.info("The attack on %s is already finished.", source)
        verdicts.append([cell["correct"] for cell in cells.values()])
        faulty.append(int((~cells[source]["has_gradient"]).sum()))
    clean = [classify(driver, driver.images) for driver in drivers.values()]
    return Transfer(list(drivers), eps, np.array(clean), np.array(verdicts), faulty)


def classify(driver: Driver, images: Any) -> np.ndarray:
    """Returns whether the driver's model gives each of `images` its label."""
    return np.concatenate([is_correct(driver.predict(images[rows]), driver.labels[rows]) for rows in driver.batches()])


def _attacked(name: str, driver: Driver, eps: float) -> tuple[np.ndarray, np.ndarray]:
    """Returns the attack's last points, in a temporary file, and whether each had a finite, non-zero gradient."""
    stage = Stage("mi-fgsm", MomentumFgsm(Linf(eps), STEPS, eps * RELATIVE_STEP_SIZE), goal="all_steps")
    with tempfile.TemporaryFile() as file:
        points = np.memmap(file, np.float32, "w+", shape=driver.images.shape)
    has_gradient = np.ones(len(points), bool)
    with progress_bar(f"attacking {name}", len(points), "image") as bar:
        for ended, _ in driver.run(stage, driver.labels[None], np.ones((1, len(points)), bool)):
            for _, example, status, witness, _ in ended:
                points[example] = witness.point
                has_gradient[example] = not (status.zero_gradient or status.nonfinite_gradient)
            bar.update(len(ended))
    return points, has_gradient


def _network_id(driver: Driver, progress: Path) -> str:
    """Returns an id that stays the same for as long as the network has these weights and computes the same."""
    prefix = f"network-{driver.classifier.weights_sha256()[:24]}"
    for path in sorted(progress.glob(f"{prefix}-*.npz")):
        if (stored := _read(path)) and output_fingerprint.OutputFingerprint(**stored).matches(driver.classifier):
            return path.stem
    found = output_fingerprint.take(driver.classifier, output_fingerprint.choose_images(driver.images), True)
    path = (
        progress / f"{prefix}-{hashlib.sha256(found.logits.tobytes() + found.gradients.tobytes()).hexdigest()[:8]}.npz"
    )
    files.write_arrays(path, found._asdict())
    return path.stem


def _read(path: Path) -> dict[str, np.ndarray]:
    """Returns a file's arrays, or none if it is missing or damaged, in which case its work is done again."""
    try:
        return files.read_arrays(path)
    except DamagedError:
        return {}
