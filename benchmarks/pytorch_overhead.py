"""Measures what evaluating a live PyTorch module costs beside the module itself. It needs the `torch` extra."""

import argparse
import statistics
import time
from typing import Any

import numpy as np
import torch

import arobust
from arobust.adapters.pytorch import TorchClassifier
from arobust.attacks.apgd import apgd
from arobust.attacks.threats import Linf
from arobust.evaluation.engine.driver import Driver
from arobust.evaluation.engine.stages import Stage
from benchmarks import robust_models, timing
from benchmarks.autoattack_strength import first_images, parser_with_folders

SLOTS = 512


class _Free(torch.nn.Module):  # type: ignore[name-defined]
    """Costs next to nothing, and cannot be broken."""

    def forward(self, images: Any) -> Any:
        return images[:, :, 0, 0] + torch.tensor([9.0, 0, 0])


def milliseconds_of_a_round(open_trials: int) -> float:
    """Times APGD in Linf at 32 px. With under 25 steps, the driver looks at the slots after every round."""
    images, labels = np.full((SLOTS, 32, 32, 3), 0.5, np.float32), np.zeros(SLOTS, np.int32)
    driver = Driver(TorchClassifier(_Free(), images.shape), images, labels, SLOTS, seed=0)
    rounds = driver.run(Stage("timed", apgd(Linf(8 / 255), 22)), labels[None], np.arange(SLOTS)[None] < open_trials)
    return 1000 * statistics.median(np.diff([time.perf_counter() for _ in rounds]))


def passes_of_fast(flags: argparse.Namespace, dtype: Any) -> int:
    module = robust_models.load_module(flags.models, "cnn_a_pgd_2px").to(dtype)
    found = arobust.evaluate(module, *first_images(flags.data, 100), eps={"linf": 2 / 255}, suite="fast")
    return found.forward_passes + found.backward_passes


def main() -> None:
    flags = parser_with_folders(__doc__).parse_args()
    pairs: dict[str, list[float]] = {
        f"Milliseconds of a round with 4 and {SLOTS} slots open": [milliseconds_of_a_round(n) for n in (4, SLOTS)],
        "Passes of `fast` in bfloat16 and float32": [
            passes_of_fast(flags, each) for each in (torch.bfloat16, torch.float32)
        ],
    }
    rows = [{"Measure": name, "Values": f"{a:.5g}, {b:.5g}", "Ratio": f"{a / b:.2f}"} for name, (a, b) in pairs.items()]
    print(timing.describe_machine("torch"), timing.markdown_table(rows), sep="\n\n")


if __name__ == "__main__":
    main()
