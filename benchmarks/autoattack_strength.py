"""Compares a suite's verdicts on three public robust models with those of the authors' AutoAttack."""

import argparse
import time
from pathlib import Path
from typing import Any

import numpy as np

import arobust
from arobust import data
from benchmarks import robust_models, timing


def parser_with_folders(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--models", type=Path, required=True, help="the folder of the models and autoattack.json")
    parser.add_argument("--data", default="", help="where CIFAR-10 is, as for data.dir")
    return parser


def first_images(directory: str, count: int) -> tuple[np.ndarray, np.ndarray]:
    split = data.load_split("cifar10", directory, "test").first(count)
    return data.EvaluationImages(split, 32)[:], split.labels


def compare(case: dict[str, Any], suite: str, models: Path, directory: str) -> str:
    """Runs the suite on one reference case, and returns its row of the table."""
    images, labels = first_images(directory, case["images"])
    start = time.perf_counter()
    found = arobust.evaluate(
        robust_models.load(models, case["model"]), images, labels, eps={case["norm"]: case["eps"]}, suite=suite
    )
    seconds = time.perf_counter() - start
    ours, theirs = set(np.flatnonzero(found.robust)), set(case["robust_indices"])
    passes, their_passes = (
        found.forward_passes + found.backward_passes,
        case["forward_passes"] + case["backward_passes"],
    )
    return (
        f"| `{case['model']}` | {case['norm']} {case['eps']:.3g} | {len(images)} | {len(ours)} | {len(theirs)} "
        f"| {len(ours - theirs)}, {len(theirs - ours)} | {passes:,} | {their_passes / passes:.1f} | {seconds:.0f} "
        f"| {len(found.warnings)} |"
    )


def main() -> None:
    parser = parser_with_folders(__doc__)
    parser.add_argument("--suite", default="autoattack", choices=("autoattack", "fast"))
    parser.add_argument("--cases", type=int, nargs="*", default=range(5), help="places in autoattack.json")
    flags = parser.parse_args()
    print(timing.describe_machine())
    print(
        "| Model | Radius | Images | Robust | Reference | Missed, extra | Passes | Times fewer | Seconds | Warnings |"
    )
    print("| --- | --- |" + " --: |" * 8)
    for index in flags.cases:
        print(
            compare(robust_models.reference_cases(flags.models)[index], flags.suite, flags.models, flags.data),
            flush=True,
        )


if __name__ == "__main__":
    main()
