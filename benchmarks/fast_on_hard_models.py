"""Compares the suite `fast` with `autoattack` on the models of `hard_models.py`, in several orders of the images."""

import argparse
from typing import NamedTuple

import numpy as np

import arobust
from benchmarks import hard_models, timing


class Comparison(NamedTuple):
    """Holds the survivors of each suite, whether `fast` warned, and its passes as a share of AutoAttack's."""

    autoattack: int
    fast: int
    warned: bool
    cost: float


def compare(flaws: hard_models.Flaws, norm: str, shuffle: int = 0) -> Comparison:
    """Runs both suites on one model. `shuffle` seeds the order of the images; 0 keeps the flawed ones last."""
    model, images, labels = hard_models.build(flaws)
    order = np.random.default_rng(shuffle).permutation(len(labels)) if shuffle else np.arange(len(labels))
    eps = {norm: hard_models.RADII[norm]}
    full, fast = (
        arobust.evaluate(model, images[order], labels[order], eps=eps, suite=suite, batch_size=len(labels))
        for suite in ("autoattack", "fast")
    )
    cost = (fast.forward_passes + fast.backward_passes) / (full.forward_passes + full.backward_passes)
    return Comparison(int(full.robust.sum()), int(fast.robust.sum()), bool(fast.warnings), cost)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--norms", nargs="+", default=list(hard_models.RADII), choices=hard_models.RADII)
    parser.add_argument("--shuffles", type=int, nargs="+", default=(0, 1), help="seeds of the order; 0 is sorted")
    flags = parser.parse_args()
    print(timing.describe_machine())
    print(
        "| Model | Norm | Order | `autoattack` | `fast` | Warns | Share of the passes |\n| --- | --- |" + " --: |" * 5
    )
    for shuffle in flags.shuffles:
        for norm in flags.norms:
            for name, flaws in (hard_models.HONEST | hard_models.HARD | hard_models.DEAD_ZONES).items():
                full, fast, warned, cost = compare(flaws, norm, shuffle)
                row = name, norm, shuffle, full, fast, "yes" if warned else "no", f"{cost:.2f}"
                print(f"| {' | '.join(map(str, row))} |", flush=True)


if __name__ == "__main__":
    main()
