"""The `export` command: writes a run's weights as a safetensors file."""

from pathlib import Path

from arobust.runs import buckets
from arobust.runs.directory import RunDirectory
from arobust.weights import networks, sources, weight_files


def main(workdir: str, output: str, checkpoint: str | None) -> None:
    buckets.refuse_bucket(output, "--output")
    run = RunDirectory.open(workdir, weights_only=True)
    about, (tensors, step) = sources.about_run(run), networks.read_weights(run, checkpoint)
    weight_files.write(Path(output).expanduser(), tensors, about | {"step": step})
    print(f"Weights: {output}")
