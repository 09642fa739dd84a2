"""The `export` command: writes a run's weights as a safetensors file."""

from pathlib import Path

from arobust.runs import buckets
from arobust.runs.directory import RunDirectory
from arobust.weights import networks, weight_files


def main(workdir: str, output: str, checkpoint: str | None) -> None:
    buckets.refuse_bucket(output, "--output")
    run = RunDirectory.open(workdir, weights_only=True)
    settings, (tensors, _) = run.read_settings(), networks.read_weights(run, checkpoint)
    about = settings.model.name, settings.data.image_size, run.read_metadata().class_names
    weight_files.write(Path(output).expanduser(), tensors, *about)
    print(f"Weights: {output}")
