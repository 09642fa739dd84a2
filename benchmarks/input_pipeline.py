"""Measures how fast worker processes make training images, and what each image costs the training process itself."""

import argparse
import contextlib
import time

import numpy as np

from arobust import data
from arobust.config import config_files, datasets, parsing
from benchmarks import timing

_SECONDS = 8


def measure(name: str, directory: str, workers: int) -> dict[str, str]:
    settings = parsing.override(config_files.load_settings(name), {"data.dir": directory})
    batches = data.training_batches(
        datasets.load_split(settings, "train", None),
        image_size=settings.data.image_size,
        augmentation=settings.data.augmentation,
        batch_size=settings.train.batch_size,
        seed=0,
        workers=workers,
    )
    with contextlib.closing(batches):
        for _ in range(4 * workers):  # those that were made while the workers started
            next(batches)
        count, start = 0, np.array([time.perf_counter(), time.process_time()])
        while time.perf_counter() - start[0] < _SECONDS:
            count += len(next(batches)[1])
        seconds, own_seconds = np.array([time.perf_counter(), time.process_time()]) - start
    return {
        "Config": f"`{name}`",
        "Images a second": f"{count / seconds:,.0f}",
        "Own CPU time for each, ms": f"{1000 * own_seconds / count:.3f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="", help="where the data sets are, as for data.dir")
    parser.add_argument("--configs", nargs="+", default=["cifar10_pvtv2", "imagenette_pvtv2"])
    parser.add_argument("--workers", type=int, default=1)
    flags = parser.parse_args()
    rows = [measure(name, flags.data, flags.workers) for name in flags.configs]
    print(timing.describe_machine(), timing.markdown_table(rows), sep="\n\n")


if __name__ == "__main__":
    main()
