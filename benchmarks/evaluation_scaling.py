"""Measures an evaluation's time and working memory as the test set grows. Each size runs in a fresh process."""

import time
from pathlib import Path

import arobust
from arobust import data
from arobust.runtime.memory import peak_bytes
from benchmarks import robust_models, timing
from benchmarks.autoattack_strength import parser_with_folders


def measure(models: Path, directory: str, suite: str, count: int) -> str:
    # Both sizes load the whole test set, and convert its pixels batch by batch, as a run does.
    split = data.load_split("cifar10", directory, "test").first(count)
    model, start = robust_models.load(models, "cnn_a_pgd_2px"), time.perf_counter()
    found = arobust.evaluate(model, data.EvaluationImages(split, 32), split.labels, eps={"linf": 2 / 255}, suite=suite)
    seconds, passes = time.perf_counter() - start, found.forward_passes + found.backward_passes
    peak = peak_bytes() / 2**20
    return f"| {count:,} | {found.accuracy['worst_case']:.1%} | {passes:,} | {seconds:.0f} | {peak:.0f} |"


def main() -> None:
    parser = parser_with_folders(__doc__)
    parser.add_argument("--suite", default="fast")
    parser.add_argument("--sizes", type=int, nargs="+", default=(1000, 10_000))
    flags = parser.parse_args()
    print(timing.describe_machine())
    print("| Images | Robust | Passes | Seconds | Peak memory, MiB |\n|" + " --: |" * 5)
    for count in flags.sizes:
        print(timing.in_new_process(measure, flags.models, flags.data, flags.suite, count), flush=True)


if __name__ == "__main__":
    main()
