"""`evaluate`: from a model and labelled images to verdicts."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from arobust import devices, modules
from arobust.attacks import inputs
from arobust.attacks.threats import threat_model
from arobust.errors import UserError
from arobust.evaluation import diagnostics, suites
from arobust.evaluation.driver import Driver, choose_batch_size
from arobust.evaluation.ledger import Ledger
from arobust.evaluation.results import AdversarialImages, Evaluation
from arobust.evaluation.slots import is_correct
from arobust.evaluation.store import ImageStore
from arobust.progress import progress_bar


def evaluate(
    model: modules.Classifier,
    images: Any,
    labels: Any,
    *,
    eps: Mapping[str, float | str],
    suite: str = "autoattack",
    batch_size: int | None = None,
    seed: int = 0,
) -> Evaluation:
    """Attacks `model` on NHWC `images` in [0, 1], at each radius of `eps`, such as `{"linf": 8 / 255, "l2": 0.5}`.

    `model` is an NNX module, which is used in evaluation mode and float32 and left unchanged, or any JAX function
    from images to logits. The work is split over all local devices. Verdicts depend on `seed`, and not on
    `batch_size` or the devices.

    >>> def model(images):
    ...     brightness = images.mean(axis=(1, 2, 3))
    ...     return jax.numpy.stack([brightness - 0.5, 0.5 - brightness], axis=-1)
    >>> images = np.stack([np.full((8, 8, 3), level) for level in (0.52, 0.9)])
    >>> evaluate(model, images, np.array([0, 0]), eps={"linf": 8 / 255}, suite="pgd").accuracy
    {'clean': 1.0, 'pgd_linf': 0.5, 'worst_case': 0.5}
    """
    return run_suite(model, images, labels, eps=eps, suite=suite, batch_size=batch_size, seed=seed)


def run_suite(
    model: modules.Classifier,
    images: Any,
    labels: Any,
    *,
    eps: Mapping[str, float | str],
    suite: str,
    batch_size: int | None,
    seed: int,
    mesh: Mesh | None = None,
    show_progress: bool = True,
) -> Evaluation:
    """`evaluate`, with the options that runs need."""
    if not isinstance(eps, Mapping):
        raise UserError(f"eps maps norms to radii, as in {{'linf': 8 / 255}}. It is {eps!r}.")
    if batch_size is not None and batch_size < 1:
        raise UserError(f"batch_size must be at least 1, or None to let arobust choose. It is {batch_size}.")
    protocol = suites.find(suite)
    threats = [threat_model(norm, radius, called=f"eps[{norm!r}]") for norm, radius in eps.items()]
    # Only arobust's own image sources are read lazily: they decode on demand, and have a NumPy dtype.
    images = images if isinstance(getattr(images, "dtype", None), np.dtype) else np.asarray(images)
    images, labels = jax.device_get(images), np.asarray(labels)
    inputs.check_layout(images, labels)
    mesh = mesh or devices.data_mesh()
    batch_size = choose_batch_size(batch_size, images.shape, mesh)

    # GPUs and TPUs multiply at less than float32 precision unless told otherwise.
    with jax.default_matmul_precision("highest"):
        classifier = modules.as_classifier(modules.in_float32(model) if isinstance(model, nnx.Module) else model)
        classes = inputs.count_classes(classifier, (batch_size, *images.shape[1:]))
        inputs.check_labels(labels, classes)
        driver = Driver(classifier, images, labels.astype(np.int32), batch_size=batch_size, seed=seed, mesh=mesh)
        clean, warnings = _judge_clean(driver)
        ledgers = {}
        for column in (column for threat in threats for column in protocol.columns(threat, classes)):
            ledger = ledgers[column.name] = Ledger(clean, ImageStore(images.shape[1:]))
            for stage in column.stages if column.threat.eps > 0 else ():
                _run_stage(driver, column, stage, ledger, show_progress)
            warnings += diagnostics.of_column(column.name, ledger)

    return Evaluation(
        correct={"clean": clean, **{name: ledger.standing for name, ledger in ledgers.items()}},
        adversarial=AdversarialImages(images, {name: ledger.store for name, ledger in ledgers.items()}),
        warnings=warnings,
        forward_passes=driver.forward_passes,
        backward_passes=driver.backward_passes,
    )


def _batches(driver: Driver) -> Iterator[np.ndarray]:
    examples = np.arange(len(driver.labels))
    return iter(np.split(examples, examples[driver.batch_size :: driver.batch_size]))


def _judge_clean(driver: Driver) -> tuple[np.ndarray, list[str]]:
    correct, nonfinite = [], 0
    for examples in _batches(driver):
        pixels = driver.pixels(examples)
        inputs.check_pixels(pixels)
        logits = driver.predict(pixels)
        correct.append(is_correct(logits, driver.labels[examples]))
        nonfinite += (~np.isfinite(logits).all(-1)).sum()
    return np.concatenate(correct), diagnostics.describe_fault("clean", "nonfinite_logits", nonfinite)


def _run_stage(driver: Driver, column: suites.Column, stage: suites.Stage, ledger: Ledger, show: bool) -> None:
    targets = np.tile(driver.labels, (stage.restarts, 1))
    total = int(ledger.open_trials(stage.name, targets).sum())
    with progress_bar(f"{column.name}: {stage.name}", total, "trial", show=show and total > 0) as bar:

        def on_progress() -> None:
            bar.set_postfix_str(f"accuracy so far {ledger.standing.mean():.1%}", refresh=False)
            bar.update(total - int(ledger.open_trials(stage.name, targets).sum()) - bar.n)

        driver.run(stage, targets, ledger, on_progress)
