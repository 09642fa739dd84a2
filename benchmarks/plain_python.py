"""Times `arobust.attacks.pgd` as a user's own script calls it, beside PyTorch. It needs the `torch` extra.

Nothing tunes this process, so JAX has one CPU device and the system's usual memory pages.
"""

import argparse
import statistics
from typing import Any

import jax
import numpy as np
import torch
from flax import nnx

import arobust
from benchmarks import equivalents, timing, torch_work
from benchmarks.jax_work import EPS, Work

_LAYERS = ((3, 32, 1), (32, 32, 1), (32, 64, 2), (64, 64, 1), (64, 128, 2))  # inputs, outputs and stride


class OwnNetwork(nnx.Module):
    """Has five of Flax's own convolutions, and nothing of arobust's."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.layers = nnx.List([nnx.Conv(i, o, (3, 3), stride, padding=1, rngs=rngs) for i, o, stride in _LAYERS])
        self.head = nnx.Linear(128, 10, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        for layer in self.layers:
            x = nnx.relu(layer(x))
        return self.head(x.mean((1, 2)))


def own_pair() -> tuple[Any, Any]:
    nn = torch.nn
    layers = [each for i, o, stride in _LAYERS for each in (nn.Conv2d(i, o, 3, stride, 1), nn.ReLU())]
    return OwnNetwork(nnx.Rngs(0)), nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10))


def compare(title: str, model: Any, equivalent: Any, flags: argparse.Namespace) -> dict[str, str]:
    rng = np.random.default_rng(0)
    batch = rng.random((128, 32, 32, 3), np.float32), rng.integers(10, size=128, dtype=np.int32)

    def attack(model: Any, images: Any) -> jax.Array:
        options = {"norm": "linf", "eps": EPS, "steps": flags.steps, "step_size": EPS / 10, "key": jax.random.key(0)}
        return arobust.attacks.pgd(model, images, batch[1], **options)  # type: ignore[arg-type]

    jitted = nnx.jit(attack)
    work: dict[str, Work] = {
        "arobust": lambda: attack(model, batch[0]).block_until_ready(),
        "under `nnx.jit`": lambda: jitted(model, batch[0]).block_until_ready(),
    }
    for mode in flags.modes:
        work[mode] = torch_work.Contender(equivalent, *batch, compiled=mode == "compile", dtype="float32").attack(
            flags.steps
        )
    timing.time_in_turns(work, 1)
    times = timing.time_in_turns(work, flags.rounds).items()
    return {"Network": title} | {f"{who}, ms": f"{1000 * statistics.median(t) / flags.steps:.0f}" for who, t in times}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--modes", nargs="+", default=("eager", "compile"), choices=("eager", "compile"))
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    pairs = {"five `nnx.Conv` layers": own_pair(), "`pvtv2_b1_cifar`": equivalents.random_pair("pvtv2_b1_cifar")}
    rows = [compare(title, *pair, flags) for title, pair in pairs.items()]
    print(timing.describe_machine("torch", "timm"), timing.markdown_table(rows), sep="\n\n")


if __name__ == "__main__":
    main()
