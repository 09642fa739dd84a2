"""Measures transfer: attacks each network, and has every network classify the attacked images.

The attack takes all of its steps. One that stops at its first success leaves images on the source's decision boundary,
where they hardly fool another network.
"""

import functools
import hashlib
import logging
import tempfile
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from arobust.adapters import mistakes, modules
from arobust.adapters.pytorch import TorchClassifier
from arobust.attacks.base import Attack, Feedback, Trial, query
from arobust.attacks.momentum import MomentumFgsm
from arobust.attacks.pytrees import in_32_bits
from arobust.attacks.threats import Linf
from arobust.errors import DamagedError
from arobust.evaluation.engine.driver import Driver, compile_for
from arobust.evaluation.engine.pytorch_driver import query_pytorch
from arobust.evaluation.engine.slots import is_correct
from arobust.evaluation.stored import output_fingerprint
from arobust.kernels.substitution import with_fast_convolutions
from arobust.runs.evaluation_folder import Signature
from arobust.runs.records import Transfer
from arobust.runtime import devices, files
from arobust.runtime.progress import progress_bar

logger = logging.getLogger(__name__)

STEPS, RELATIVE_STEP_SIZE = 10, 1 / 4  # 2/255 at the usual 8/255


class Network(NamedTuple):
    """Holds a model, and the driver that puts the test images through it."""

    model: Any
    driver: Driver


def measure(networks: Mapping[str, Network], eps: float, data_sha256: str, progress: Path) -> Transfer:
    """Returns the verdicts of every pair. Each is kept in the folder `progress`, under a hash of all that made it."""
    identities = {name: _identity(network, progress) for name, network in networks.items()}
    verdicts, faulty = [], []
    for source, network in networks.items():
        made_from = {name: f"{data_sha256} {eps!r} {identities[source]} {identities[name]}" for name in networks}
        paths = {
            name: progress / f"{hashlib.sha256(text.encode()).hexdigest()[:24]}.npz" for name, text in made_from.items()
        }
        cells = {name: _read(path) for name, path in paths.items()}
        if missing := [name for name, cell in cells.items() if not cell]:
            images, has_gradient = _attacked(source, network.driver, eps)
            for name in missing:
                cells[name] = {"correct": classify(networks[name].driver, images), "has_gradient": has_gradient}
                files.write_arrays(paths[name], cells[name])
        else:
            logger.info("The attack on %s is already finished.", source)
        verdicts.append([cell["correct"] for cell in cells.values()])
        faulty.append(int((~cells[source]["has_gradient"]).sum()))
    clean = [classify(network.driver, network.driver.images) for network in networks.values()]
    return Transfer(list(networks), eps, np.array(clean), np.array(verdicts), faulty)


def classify(driver: Driver, images: Any) -> np.ndarray:
    """Returns whether the driver's model gives each of `images` its label."""
    return np.concatenate([is_correct(driver.predict(images[rows]), driver.labels[rows]) for rows in driver.batches()])


def _attacked(name: str, driver: Driver, eps: float) -> tuple[np.ndarray, np.ndarray]:
    """Returns the attack's last points, in a temporary file, and whether each had a finite, non-zero gradient."""
    attack = in_32_bits(MomentumFgsm(Linf(eps), STEPS, eps * RELATIVE_STEP_SIZE))
    with tempfile.TemporaryFile() as file:
        points = np.memmap(file, np.float32, "w+", shape=driver.images.shape)
    has_gradient = np.ones(len(points), bool)
    start, ask, move = (compile_for(driver.mesh, each, at_highest=False) for each in (_start, _ask, _move))
    with progress_bar(f"attacking {name}", len(points), "image") as bar, mistakes.explained_gradient():
        for rows in driver.batches():
            padded = np.resize(rows, driver.batch_size)
            labels = driver.labels[padded]
            trials = Trial(*devices.put((driver.pixels(padded), labels, labels, padded), devices.batched(driver.mesh)))
            states, is_sound = start(attack, trials)
            for _ in range(STEPS):
                if isinstance(driver.classifier, TorchClassifier):
                    feedback = query_pytorch(
                        driver.classifier, attack, states.point, trials, True, np.arange(len(rows))
                    )
                else:
                    feedback = ask(driver.classifier, attack, states.point, trials)
                states, is_sound = move(attack, states, trials, feedback, is_sound)
            points[rows], has_gradient[rows] = (each[: len(rows)] for each in devices.fetch((states.point, is_sound)))
            bar.update(len(rows))
    return points, has_gradient


def _start(attack: Attack, trials: Trial) -> tuple[Any, jax.Array]:
    return jax.vmap(attack.init)(trials), jnp.ones(len(trials.label), bool)


def _ask(classifier: Any, attack: Attack, points: jax.Array, trials: Trial) -> Feedback:
    return query(functools.partial(with_fast_convolutions, classifier), attack, points, trials, allow_infinity=True)


def _move(attack: Attack, states: Any, trials: Trial, feedback: Feedback, is_sound: jax.Array) -> tuple[Any, jax.Array]:
    size = jnp.abs(feedback.gradient).sum((1, 2, 3))
    usable = feedback._replace(gradient=jnp.where(jnp.isfinite(feedback.gradient), feedback.gradient, 0))
    is_sound &= jnp.isfinite(size) & ((size > 0) | (states.step > 0))
    return jax.vmap(attack.update)(states, trials, usable), is_sound


def _identity(network: Network, progress: Path) -> str:
    """Returns a word that stays the same for as long as the network has these weights and computes the same."""
    signer, weights = output_fingerprint.Signer(network.model), modules.fingerprint(network.model)[:24]
    for path in sorted(progress.glob(f"network-{weights}-*.npz")):
        if (stored := _read(path)) and signer.matches(Signature(**stored)):  # type: ignore[arg-type]
            return path.stem
    signed = signer.sign(output_fingerprint.choose_images(network.driver.images), with_gradients=True)
    path = progress / f"network-{weights}-{uuid.uuid4().hex[:8]}.npz"
    files.write_arrays(path, {"images": signed.images, "logits": signed.logits, "gradients": signed.gradients})
    return path.stem


def _read(path: Path) -> dict[str, np.ndarray]:
    """Returns a file's arrays, or none if it is missing or damaged, in which case its work is done again."""
    try:
        return files.read_arrays(path)
    except DamagedError:
        return {}
