"""The `export` command: writes a run's weights for arobust or for PyTorch."""

from pathlib import Path

from arobust.runs import buckets
from arobust.runs.directory import RunDirectory
from arobust.weights import exporting


def main(workdir: str, output: str, checkpoint: str | None) -> None:
    buckets.refuse_bucket(output, "--output")
    lines = exporting.export(RunDirectory.open(workdir, weights_only=True), Path(output).expanduser(), checkpoint)
    heading = "# These lines build the model, which takes NCHW pixels in [0, 1]." if lines else f"Weights: {output}"
    print(heading, *lines, sep="\n")
