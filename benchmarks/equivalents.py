"""Builds the equivalents: PyTorch networks that compute the same functions as ours, for tests and benchmarks."""

import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch
from safetensors.torch import save_file

import arobust
from arobust.adapters import modules
from arobust.models import equivalents, zoo

nn = torch.nn


def build(name: str, classes: int = 10) -> Any:
    """Runs the lines that `arobust export` prints for this network."""
    found, variables = equivalents.find(name, classes, zoo.find(name).image_size, {}), {"torch": torch}
    assert found, f"{name} has no equivalent"
    exec("\n".join(found.lines), variables)
    return variables["network"]


class Normalized(nn.Module):  # type: ignore[name-defined]
    """Normalises the pixels before `network`, as `zoo.Normalized` does."""

    def __init__(self, network: Any, mean: np.ndarray, std: np.ndarray) -> None:
        super().__init__()
        self.network = network
        self.register_buffer("mean", torch.tensor(mean).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(3, 1, 1))

    def forward(self, images: Any) -> Any:
        return self.network((images - self.mean) / self.std)


def random_pair(name: str) -> tuple[Any, Any]:
    """Returns our network and its equivalent, in evaluation mode, with the same random weights and statistics."""
    torch.manual_seed(0)
    equivalent = build(name)
    # A fresh network's zero heads, tables and biases, and its unit scales, would hide mistakes.
    for key, tensor in equivalent.state_dict().items():
        if tensor.is_floating_point() and (tensor.ndim == 1 or "bias" in key or not tensor.any()):
            tensor.add_(0.2 * torch.rand_like(tensor) - 0.1)
    ours: Any = arobust.create_model(name, num_classes=10, image_size=zoo.find(name).image_size)
    with tempfile.TemporaryDirectory() as folder:
        save_file(equivalent.state_dict(), Path(folder, "equivalent.safetensors"))
        arobust.load_weights(ours, Path(folder, "equivalent.safetensors"))
    return ours, Normalized(equivalent, np.array(ours.mean[...]), np.array(ours.std[...])).eval().requires_grad_(False)


def to_torch(images: np.ndarray) -> Any:
    """Converts NHWC images to an NCHW tensor."""
    return torch.tensor(np.asarray(images)).permute(0, 3, 1, 2).contiguous()


def relative_errors(ours: Any, equivalent: Any, images: np.ndarray) -> tuple[float, float]:
    """Returns the relative L2 errors of our logits, and of our input gradient of a random weighted sum of them."""
    inputs = to_torch(images).requires_grad_()
    logits = equivalent(inputs)
    mix = np.random.default_rng(0).standard_normal(logits.shape, np.float32)
    (gradient,) = torch.autograd.grad(logits, inputs, torch.tensor(mix))

    @jax.jit
    def both(classifier: modules.LogitsFunction, images: Any) -> tuple[jax.Array, jax.Array]:
        logits, pull_back = jax.vjp(classifier, images)
        return logits, pull_back(mix)[0]

    with jax.default_matmul_precision("highest"):
        found = both(modules.as_classifier(ours), images)
    expected = logits.detach().numpy(), gradient.permute(0, 2, 3, 1).numpy()
    first, second = (float(np.linalg.norm(a - b) / np.linalg.norm(b)) for a, b in zip(found, expected, strict=True))
    return first, second
