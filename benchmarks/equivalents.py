"""Builds the equivalents: PyTorch networks that compute the same functions as ours, for tests and benchmarks."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import timm
import torch
from safetensors.torch import save_file
from torchvision import models

import arobust
from arobust.adapters import modules
from arobust.models import zoo

nn = torch.nn
_timm = partial(timm.create_model, num_classes=10)


def _cifar_resnet(build: Callable[..., Any]) -> Any:
    net = build(num_classes=10)
    net.conv1, net.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
    return net


def _cifar_vgg() -> Any:
    net = nn.Sequential()
    net.features = models.vgg.make_layers(models.vgg.cfgs["D"], batch_norm=True)
    net.flatten, net.classifier = nn.Flatten(), nn.Linear(512, 10)
    return net


def _poolformer(name: str, *, cifar: bool) -> Any:
    net = _timm(name)
    if cifar:
        net.stem.conv = nn.Conv2d(3, 64, 2, stride=2, padding=2)
    net.head = nn.Sequential()
    net.head.norm, net.head.pool = nn.GroupNorm(1, 512), nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    net.head.fc = nn.Linear(512, 10)
    net.forward_head = net.head.forward
    return net


def _cifar_levit() -> Any:
    net = _timm("levit_128s", distilled=False, img_size=128)
    net.stem.conv1.linear.stride = net.stem.conv2.linear.stride = (1, 1)
    return net


EQUIVALENTS: dict[str, Callable[[], Any]] = {
    "resnet18_cifar": partial(_cifar_resnet, models.resnet18),
    "resnet50_cifar": partial(_cifar_resnet, models.resnet50),
    "vgg16_cifar": _cifar_vgg,
    "poolformer_s12_cifar": partial(_poolformer, "poolformer_s12", cifar=True),
    "levit128s_cifar": _cifar_levit,
    "pvtv2_b1_cifar": partial(_timm, "pvt_v2_b1", linear=True),
    "resnet18": partial(models.resnet18, num_classes=10),
    "resnet50": partial(models.resnet50, num_classes=10),
    "resnet101": partial(models.resnet101, num_classes=10),
    "preactresnet50": partial(_timm, "resnetv2_50"),
    "resnext50": partial(models.resnext50_32x4d, num_classes=10),
    "wide_resnet50": partial(models.wide_resnet50_2, num_classes=10),
    "vgg16": partial(models.vgg16_bn, num_classes=10),
    "densenet201": partial(models.densenet201, num_classes=10),
    "vit_s16": partial(_timm, "vit_small_patch16_224"),
    "vit_b16": partial(_timm, "vit_base_patch16_224"),
    "mixer_s16": partial(_timm, "mixer_s16_224"),
    "poolformer_s24": partial(_poolformer, "poolformer_s24", cifar=False),
    "swin_t": partial(_timm, "swin_tiny_patch4_window7_224"),
    "levit256": partial(_timm, "levit_256", distilled=False),
    "pvtv2_b2": partial(_timm, "pvt_v2_b2"),
}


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
    equivalent = EQUIVALENTS[name]()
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
