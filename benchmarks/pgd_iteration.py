"""One PGD iteration as training runs it, beside the same network in PyTorch eager. Needs the `torch` extra."""

import argparse
import statistics
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch

from arobust import devices, modules
from arobust.attacks.base import example_keys
from arobust.attacks.projected import Pgd
from arobust.attacks.threats import Linf
from arobust.models import zoo
from arobust.training import objectives
from arobust.training.step import count_pieces
from benchmarks import timing, twins

EPS = 8 / 255


def jax_attack(model: Any, images: np.ndarray, labels: np.ndarray, steps: int) -> Callable[[], object]:
    mesh = devices.data_mesh(jax.devices()[:1])
    pieces = count_pieces(images.shape, mesh)
    keys = example_keys(jax.random.key(0), jax.numpy.arange(len(images)))
    inputs = jax.device_put((modules.as_classifier(model), Pgd(Linf(EPS), steps, EPS / 10), images, labels, keys))
    perturb = jax.jit(objectives.perturb, static_argnums=5, compiler_options=devices.compiler_options(mesh))
    return lambda: perturb(*inputs, pieces).block_until_ready()


def torch_attack(twin: Any, images: np.ndarray, labels: np.ndarray, steps: int, layout: Any) -> Callable[[], object]:
    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    clean = twins.to_torch(images).contiguous(memory_format=layout).to(device)
    targets = torch.tensor(labels, dtype=torch.long, device=device)
    twin = twin.requires_grad_(False).to(device, memory_format=layout)

    def attack() -> object:
        point = (clean + torch.empty_like(clean).uniform_(-EPS, EPS)).clamp(0, 1)
        for _ in range(steps):
            loss = torch.nn.functional.cross_entropy(twin(point.requires_grad_()), targets)
            (gradient,) = torch.autograd.grad(loss, point)
            point = (point.detach() + EPS / 10 * gradient.sign()).clamp(clean - EPS, clean + EPS).clamp(0, 1)
        return point.cpu()

    return attack


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="pvtv2_b1_cifar", choices=twins.TWINS)
    parser.add_argument("--batch_size", type=int, default=128)
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--rounds", type=int, default=5)
    flags = parser.parse_args()
    size, rng = zoo.find(flags.model).image_size, np.random.default_rng(0)
    images = rng.random((flags.batch_size, size, size, 3), np.float32)
    labels = rng.integers(10, size=flags.batch_size, dtype=np.int32)

    print(timing.describe_machine("torch", "timm"))
    ours, twin = twins.random_pair(flags.model)
    print(
        "Relative error of logits {:.1e}, of input gradients {:.1e}".format(
            *twins.relative_errors(ours, twin, images[:8])
        )
    )
    contenders = {"arobust": jax_attack(ours, images, labels, flags.steps)}
    for name, layout in (
        ("PyTorch eager", torch.contiguous_format),
        ("PyTorch eager, channels-last", torch.channels_last),
    ):
        contenders[name] = torch_attack(twins.random_pair(flags.model)[1], images, labels, flags.steps, layout)
    first = timing.time_in_turns(contenders, 1)
    seconds = timing.time_in_turns(contenders, flags.rounds)

    print(
        "\n| | ms per iteration: median (range) | arobust is faster by | first attack, s |\n| --- | --: | --: | --: |"
    )
    for name, times in seconds.items():
        low, median, high = (1000 * pick(times) / flags.steps for pick in (min, statistics.median, max))
        ratio = statistics.median(times) / statistics.median(seconds["arobust"])
        print(f"| {name} | {median:.0f} ({low:.0f} to {high:.0f}) | {ratio:.2f}x | {first[name][0]:.1f} |")


if __name__ == "__main__":
    main()
