"""Reads what a source of weights records of how they were trained, without reading the weights."""

from pathlib import Path
from typing import Any

from arobust.models import baselines
from arobust.runs import checkpoint_choice
from arobust.runs.directory import RunDirectory
from arobust.weights import downloads, weight_files

CUT_HEAD = (
    "Only Imagenette's 10 of the network's 1,000 ImageNet logits compete, so every figure is far higher than it "
    "would be among all 1,000 classes."
)


def about_run(run: RunDirectory) -> dict[str, Any]:
    """Returns the metadata of an export of this run."""
    settings, metadata = run.read_settings(), run.read_metadata()
    return {
        "model": settings.model.name,
        "options": settings.model.options,
        "image_size": settings.data.image_size,
        "test_crop_fraction": settings.data.test_crop_fraction,
        "interpolation": settings.data.interpolation,
        "class_names": metadata.class_names,
        "notes": [CUT_HEAD] * (CUT_HEAD in metadata.data_notes and not settings.train.epochs),
    }


def as_run(source: str) -> RunDirectory | None:
    """Returns the run that `source` names, with or without a checkpoint, or None if it names something else."""
    if source.startswith(downloads.HUB_SCHEME):
        return None
    run = RunDirectory.open(checkpoint_choice.split_source(source)[0], weights_only=True)
    return run if run.looks_like_a_run() else None


def about(source: str) -> dict[str, Any]:
    """Returns those fields of `about_run` that a run, an export, a baseline or a model of timm records."""
    if source.startswith(baselines.PREFIX):
        return {"image_size": 32, "test_crop_fraction": 1.0}
    if run := as_run(source):
        return about_run(run) if run.known_class_names() else {}
    path = downloads.locate(weight_files.split_choice(source)[0], offline=False)
    if timm := weight_files.timm_preprocessing(path):
        view = {"image_size": timm.image_size, "test_crop_fraction": timm.crop_fraction}
        return view | {"interpolation": timm.interpolation}
    return weight_files.read_about(path)


def class_names(source: str) -> list[str] | None:
    """Returns the classes, in order, that a local run or export was trained on. None for any other source."""
    path = Path(checkpoint_choice.split_source(source)[0]).expanduser()
    return RunDirectory(path).known_class_names() or weight_files.read_about(path).get("class_names")
