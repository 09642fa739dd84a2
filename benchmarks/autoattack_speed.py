"""Times standard AutoAttack beside the PyTorch one (`pyautoattack`), whole or attack by attack.

It needs the `torch` extra. Our times include compilation, and our model is written with plain JAX convolutions.
"""

import dataclasses
import logging
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import pyautoattack
import torch

from arobust.attacks.threats import threat_model
from arobust.evaluation import suites
from arobust.evaluation.evaluator import Evaluator
from benchmarks import robust_models, timing
from benchmarks.autoattack_strength import first_images, parser_with_folders

ATTACKS = ("apgd-ce", "apgd-t", "fab-t", "square")


def ours(model: Any, images: np.ndarray, labels: np.ndarray, norm: str, eps: float, attacks: tuple[str, ...]) -> int:
    """Returns how many images survive these of arobust's attacks."""
    evaluator = Evaluator.start(model, images, labels, batch_size=None, seed=0, show_progress=False)
    [column] = suites.find("autoattack").columns(threat_model(norm, eps), evaluator.classes)
    chosen = dataclasses.replace(column, stages=tuple(stage for stage in column.stages if stage.name in attacks))
    return int(evaluator.attack(chosen).unbroken.sum())


def theirs(model: Any, images: np.ndarray, labels: np.ndarray, norm: str, eps: float, attacks: tuple[str, ...]) -> int:
    """Returns how many images survive these of `pyautoattack`'s attacks."""
    adversary = pyautoattack.AutoAttack(model, norm=norm.capitalize(), eps=eps, seed=0, version="standard")
    adversary.attacks_to_run, adversary.verbose = list(attacks), False
    inputs, targets = torch.tensor(images).permute(0, 3, 1, 2).contiguous(), torch.tensor(labels).long()
    attacked, _ = adversary.run_standard_evaluation(inputs, targets)
    return int((model(attacked).argmax(1) == targets).sum())


def timed(function: Callable[..., int], *arguments: Any) -> tuple[int, float]:
    start = time.perf_counter()
    return function(*arguments), time.perf_counter() - start


def main() -> None:
    parser = parser_with_folders(__doc__)
    parser.add_argument("--case", type=int, default=2, help="a place in autoattack.json, for the model and radius")
    parser.add_argument("--images", type=int, help="by default, as many as the case has")
    parser.add_argument("--alone", action="store_true", help="run each attack by itself on all images")
    flags = parser.parse_args()
    logging.disable(logging.INFO)
    case = robust_models.reference_cases(flags.models)[flags.case]
    task = *first_images(flags.data, flags.images or case["images"]), case["norm"], case["eps"]
    in_jax = robust_models.load(flags.models, case["model"])
    in_torch = robust_models.load_module(flags.models, case["model"])

    print(timing.describe_machine("torch", "pyautoattack"))
    print(f"{case['model']}, {case['norm']} {case['eps']:.3g}, {len(task[0])} images\n")
    print("| Attack | Robust: ours | PyTorch | Seconds: ours | PyTorch | Ratio |\n| --- |" + " --: |" * 5)
    for attacks in [(name,) for name in ATTACKS] if flags.alone else [ATTACKS]:
        (robust, seconds), (reference, limit) = (
            timed(ours, in_jax, *task, attacks),
            timed(theirs, in_torch, *task, attacks),
        )
        figures = f"{robust} | {reference} | {seconds:.0f} | {limit:.0f} | {seconds / limit:.2f}"
        print(f"| {', '.join(attacks)} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
