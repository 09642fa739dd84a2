"""Chooses the driver and the devices that suit a model."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from arobust.adapters import jax_models
from arobust.adapters.pytorch import TorchClassifier
from arobust.adapters.pytorch_network import unwrap
from arobust.attacks import inputs
from arobust.attacks.tracing import as_traced_now
from arobust.evaluation.engine.driver import Driver, choose_batch_size
from arobust.evaluation.engine.pytorch_driver import PyTorchDriver
from arobust.evaluation.engine.random_driver import RandomDriver
from arobust.runtime import devices


def make_driver(
    model: Any, images: Any, labels: np.ndarray, *, batch_size: int | None, seed: int, mesh: Mesh, randomised: bool
) -> tuple[Driver, int]:
    """Checks the model on images of this shape, and returns its driver and its number of classes."""
    classifier: Any
    if (module := unwrap(model)) is not None:
        classifier, mesh = TorchClassifier(module), devices.data_mesh(jax.devices("cpu")[:1])
        size = choose_batch_size(batch_size, images.shape, mesh, on_cpu=classifier.is_on_cpu)
        classes, kind = classifier.count_classes(images.shape), RandomDriver if randomised else PyTorchDriver
        driver = kind(classifier, images, labels, batch_size=size, seed=seed, mesh=mesh)
        if isinstance(driver, PyTorchDriver) and batch_size is None:
            driver.widening = 3  # On a CPU, a forward pass costs a sixth less for each image at 64 than at 32.
        return driver, classes

    classifier = jax_models.with_fixed_key(model) if randomised else jax_models.for_evaluation(model)
    shape = (choose_batch_size(batch_size, images.shape, mesh), *images.shape[1:])
    classes = inputs.count_classes(classifier, shape)
    if mesh.size > 1 and not mesh.is_multi_process and jax_models.calls_python(classifier, shape):
        # A callback waits for a thread that another device's work may be holding, and so can deadlock.
        mesh = devices.data_mesh([mesh.devices.flat[0]])
        shape = (choose_batch_size(batch_size, images.shape, mesh), *images.shape[1:])
    classifier = jax_models.with_key(model) if randomised else as_traced_now(classifier, shape)
    on_devices = devices.put(classifier, devices.replicated(mesh))
    return (RandomDriver if randomised else Driver)(
        on_devices, images, labels, batch_size=shape[0], seed=seed, mesh=mesh
    ), classes
