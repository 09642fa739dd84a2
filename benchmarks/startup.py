"""Seconds from starting Python until a config's training step is compiled, with an empty and with a warm cache."""

import argparse
import os
import subprocess
import sys
import tempfile
import time

from arobust.runtime import tuning

_CHILD = "import sys; from benchmarks.startup import get_ready; get_ready(*sys.argv[1:])"


def get_ready(name: str, directory: str) -> None:
    """What `arobust train` does before its first step. It imports late, since that is part of the wait."""
    tuning.turn_on()
    import numpy as np

    from arobust.config import config_files, parsing
    from arobust.runtime import devices
    from arobust.training import step
    from arobust.workflows import training

    settings = parsing.override(config_files.load_settings(name), {"data.dir": directory})
    with tempfile.TemporaryDirectory() as workdir, training.prepared(settings, workdir) as job:
        plan, mesh, size = training.make_plan(job), devices.data_mesh(), settings.data.image_size
    batch = np.zeros((plan.train.batch_size, size, size, 3), np.uint8), np.zeros(plan.train.batch_size, np.int32)
    state = step.initial_state(job.model, plan, mesh)
    step.compile_step(job.model, plan, mesh).lower(state, *devices.put_shares(batch, mesh)).compile()


def main() -> None:
    from arobust.config import paper

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="", help="where the data set is, as for data.dir")
    parser.add_argument("--configs", nargs="+", default=[f"cifar10_{name}" for name in paper.ARCHITECTURES])
    flags = parser.parse_args()
    tuning.ask_for_huge_pages()
    print("| Config | Cold, s | Warm, s |\n| --- | --: | --: |")
    for name in flags.configs:
        with tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"]:
            marks = [time.perf_counter()]
            for _ in range(2):
                subprocess.run([sys.executable, "-c", _CHILD, name, flags.data], check=True)
                marks.append(time.perf_counter())
        print(f"| `{name}` | {marks[1] - marks[0]:.0f} | {marks[2] - marks[1]:.0f} |", flush=True)


if __name__ == "__main__":
    main()
