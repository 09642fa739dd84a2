"""Checks a live PyTorch module on its own device, with JAX's memory settings at their defaults."""

import copy
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

import arobust
from arobust.adapters.pytorch import TorchClassifier
from benchmarks.accelerator.checks import finding, relative_error


def module_on_its_device() -> Iterator[str]:
    """Compares a module on CUDA, if there is that, with itself on the CPU. It must run before anything starts JAX."""
    import torch

    os.environ.pop("XLA_PYTHON_CLIENT_PREALLOCATE", None)
    torch.manual_seed(0)
    nn, device = torch.nn, "cuda" if torch.cuda.is_available() else "cpu"
    on_cpu = nn.Sequential(nn.Conv2d(3, 64, 3), nn.SiLU(), nn.Conv2d(64, 64, 3), nn.Flatten(), nn.Linear(1024, 10))
    module, images = copy.deepcopy(on_cpu).to(device), torch.rand(64, 3, 8, 8)
    logits = on_cpu(images).detach()

    def robust(model: Any) -> np.ndarray:
        return arobust.evaluate(model, images, logits.argmax(1), eps={"linf": 0.01}, suite="pgd").robust

    found, expected = robust(module), robust(on_cpu)
    yield finding(
        (found != expected).sum() <= 1 and 0 < expected.mean() < 1,
        f"a PyTorch module on {device} leaves {found.sum()} images, and on the CPU {expected.sum()}",
    )
    classifier = TorchClassifier(module, (64, 8, 8, 3))
    torch.set_float32_matmul_precision("high")
    with torch.autocast(device):
        error = relative_error(classifier.logits(images.permute(0, 2, 3, 1).numpy(), np.arange(64)), logits.numpy())
    yield finding(error < 2e-5, f"under TF32 and autocast, its verdicts' logits differ from the CPU's by {error:.0e}")
    if device == "cuda":
        yield from _memory(classifier, module, robust, found)


def _memory(classifier: TorchClassifier, module: Any, robust: Any, expected: np.ndarray) -> Iterator[str]:
    import jax
    import torch

    [home], usual = classifier.mesh.devices.flat, jax.devices()[0]
    yield finding(
        home.platform == usual.platform, f"attacks on {classifier.describe_devices()} keep their state on {home}"
    )
    taken, total = (usual.memory_stats() or {}).get("pool_bytes", 0), torch.cuda.mem_get_info()[1]
    yield finding(taken < total / 10, f"JAX has taken {taken / 1e9:.1f} of the {total / 1e9:.0f} GB")
    # It asks for all of the memory at 32 images.
    module.register_forward_pre_hook(lambda _, x: x[0] + 0 * x[0].new_empty(len(x[0]) * total // 128).numel())
    yield finding((robust(module) != expected).sum() <= 1, "a batch that does not fit is halved")
