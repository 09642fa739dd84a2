"""How fast one core makes training images, and how long a config's training step waits for them."""

import argparse
import contextlib
import time

import jax

from arobust import data
from arobust.commands import train
from arobust.config import config_files, parsing
from arobust.runtime import devices
from arobust.training import step
from benchmarks import timing


def measure(name: str, directory: str, steps: int) -> dict[str, str]:
    job = train.prepare(parsing.override(config_files.load_settings(name), {"data.dir": directory}), "unused", None)
    options, size, mesh = job.settings.data, job.settings.train.batch_size, devices.data_mesh()
    assert job.train is not None

    def stream(workers: int | None) -> contextlib.closing:
        how = {"image_size": options.image_size, "augmentation": options.augmentation, "batch_size": size}
        return contextlib.closing(data.training_batches(job.train, **how, seed=0, workers=workers))  # type: ignore[arg-type]

    with stream(1) as batches:
        next(batches)
        count, start = 0, time.perf_counter()
        while time.perf_counter() - start < 5:
            count += len(next(batches)[1])
        row = {"Config": f"`{name}`", "Images/s on one core": f"{count / (time.perf_counter() - start):,.0f}"}
    if not steps:
        return row
    plan, waited, marks = train.make_plan(job), 0.0, []
    train_step, state = step.compile_step(job.model, plan, mesh), step.initial_state(job.model, plan, mesh)
    with stream(options.workers) as batches:
        for index in range(steps + 1):
            start = time.perf_counter()
            batch = jax.device_put(next(batches), devices.batched(mesh))
            # An upper bound: the real loop fetches the next batch while the step runs.
            waited += (time.perf_counter() - start) * (index > 0)
            state = jax.block_until_ready(train_step(state, *batch))[0]
            marks.append(time.perf_counter())
    seconds = marks[-1] - marks[0]
    return row | {"Step, s": f"{seconds / steps:.2f}", "Waiting for input": f"{waited / seconds:.2%}"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="", help="where the data set is, as for data.dir")
    parser.add_argument("--configs", nargs="+", default=["cifar10_pvtv2"])
    parser.add_argument("--steps", type=int, default=12, help="0 measures the pipeline alone")
    flags = parser.parse_args()
    rows = [timing.in_new_process(measure, name, flags.data, flags.steps) for name in flags.configs]
    print(timing.in_new_process(timing.describe_machine), timing.markdown_table(rows), sep="\n\n")


if __name__ == "__main__":
    main()
