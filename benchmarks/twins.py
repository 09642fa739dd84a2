"""PyTorch networks that compute the same functions as ours. Tests and benchmarks compare against them."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import timm
import torch
from flax import nnx

import arobust
from arobust import modules
from arobust.models import pvtv2, pytorch

TWINS: dict[str, Callable[[], Any]] = {
    "pvtv2_b1_cifar": lambda: timm.create_model("pvt_v2_b1", num_classes=10, linear=True),
}


class Normalized(torch.nn.Module):
    def __init__(self, network: Any, mean: np.ndarray, std: np.ndarray) -> None:
        super().__init__()
        self.network = network
        self.register_buffer("mean", torch.tensor(mean).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(3, 1, 1))

    def forward(self, images: Any) -> Any:
        return self.network((images - self.mean) / self.std)


def random_pair(name: str) -> tuple[Any, Any]:
    """Our network and its twin, in evaluation mode, with the same random weights and statistics."""
    torch.manual_seed(0)
    twin = TWINS[name]()
    # A fresh network's unit scales and zero biases would hide mistakes.
    for tensor in twin.state_dict().values():
        if tensor.is_floating_point() and tensor.ndim == 1:
            tensor.add_(0.2 * torch.rand_like(tensor) - 0.1)
    ours: Any = arobust.create_model(name, num_classes=10, image_size=32)
    tensors = {key: tensor.numpy() for key, tensor in twin.state_dict().items()}
    converted = pytorch.convert(tensors, list(modules.get_weights(ours.network)), pvtv2.TIMM_NAMES)
    modules.set_weights(ours.network, jax.device_put(converted, may_alias=False))
    return ours, Normalized(twin, np.array(ours.mean[...]), np.array(ours.std[...])).eval()


def to_torch(images: np.ndarray) -> Any:
    """NCHW, in channels-last memory."""
    return torch.tensor(np.asarray(images)).permute(0, 3, 1, 2)


def relative_errors(ours: nnx.Module, twin: Any, images: np.ndarray) -> tuple[float, float]:
    """Of the logits, and of the input gradient of a random mix of them, in L2."""
    inputs = to_torch(images).requires_grad_()
    logits = twin(inputs)
    mix = np.random.default_rng(0).standard_normal(logits.shape, np.float32)
    (gradient,) = torch.autograd.grad(logits, inputs, torch.tensor(mix))

    @jax.jit
    def both(classifier: modules.Classifier, images: jax.Array) -> tuple[jax.Array, jax.Array]:
        logits, pull_back = jax.vjp(classifier, images)
        return logits, pull_back(mix)[0]

    with jax.default_matmul_precision("highest"):
        found = both(modules.as_classifier(ours), images)  # type: ignore[arg-type]
    expected = logits.detach().numpy(), gradient.permute(0, 2, 3, 1).numpy()
    first, second = (float(np.linalg.norm(a - b) / np.linalg.norm(b)) for a, b in zip(found, expected, strict=True))
    return first, second
