"""Chooses the driver and the devices that suit a model."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from arobust.adapters import inputs, jax_models, modules
from arobust.adapters.pytorch import TorchClassifier
from arobust.adapters.pytorch_network import unwrap
from arobust.adapters.tracing import as_traced_now
from arobust.evaluation.engine import batch_size as batch_sizes
from arobust.evaluation.engine.driver import Driver
from arobust.evaluation.engine.pytorch_driver import PyTorchDriver
from arobust.evaluation.engine.random_driver import RandomDriver
from arobust.runtime import devices


def make_driver(
    model: Any, images: Any, labels: np.ndarray, *, batch_size: int | None, seed: int, mesh: Mesh, randomised: bool
) -> tuple[Driver, int]:
    """Checks the model on images of this shape, and returns its driver and its number of classes."""
    if (module := unwrap(model)) is not None:
        return _for_pytorch(TorchClassifier(module), images, labels, batch_size, seed, randomised)
    classifier = jax_models.with_fixed_key(model) if randomised else jax_models.for_evaluation(model)
    shape = (batch_sizes.choose(batch_size, images.shape, mesh.size, None), *images.shape[1:])
    classes = inputs.count_classes(classifier, shape)
    if mesh.size > 1 and not mesh.is_multi_process and jax_models.calls_python(classifier, shape):
        # A callback waits for a thread that another device's work may be holding, and so can deadlock.
        mesh = devices.data_mesh([mesh.devices.flat[0]])
    memory = None if batch_size else batch_sizes.memory_for(classifier, shape[1:], mesh)
    size = batch_sizes.choose(batch_size, images.shape, mesh.size, memory)
    classifier = jax_models.with_key(model) if randomised else as_traced_now(classifier, (size, *shape[1:]))
    kind, on_devices = RandomDriver if randomised else Driver, devices.put(classifier, devices.replicated(mesh))
    driver = kind(on_devices, images, labels, batch_size=size, seed=seed, mesh=mesh)
    driver.is_built_in = modules.is_built_in(model)
    return driver, classes


def _for_pytorch(
    classifier: TorchClassifier, images: Any, labels: np.ndarray, batch_size: int | None, seed: int, randomised: bool
) -> tuple[Driver, int]:
    classes, total = classifier.count_classes(images.shape), None if batch_size else classifier.gpu_memory()
    memory = batch_sizes.Memory(total, classifier.kept_per_image(images.shape[1:])) if total else None
    size, mesh = batch_sizes.choose(batch_size, images.shape, 1, memory), devices.data_mesh(jax.devices("cpu")[:1])
    driver = (RandomDriver if randomised else PyTorchDriver)(
        classifier, images, labels, batch_size=size, seed=seed, mesh=mesh
    )
    if isinstance(driver, PyTorchDriver) and batch_size is None:
        driver.widening = 3  # On a CPU, a forward pass costs a sixth less for each image at 64 than at 32.
    return driver, classes
