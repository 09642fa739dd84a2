"""Reads arobust's exports and PyTorch's weights."""

import json
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from arobust.errors import UserError
from arobust.models.baselines import Baseline
from arobust.runtime import files
from arobust.weights import downloads, state_dicts, torch_files


class TimmPreprocessing(NamedTuple):
    """How timm prepares a model's test images, as the model's config.json says."""

    mean: list[float]
    std: list[float]
    image_size: int
    interpolation: str
    crop_fraction: float
    architecture: str | None
    crop_mode: str | None  # "center", or a way to make images square that arobust does not have


class StoredWeights(NamedTuple):
    """Weights as they were read."""

    tensors: dict[str, np.ndarray]  # under the names that their source gives them
    is_ours: bool  # If arobust did not write them, they are in PyTorch's layouts.
    about: Mapping[str, Any] = MappingProxyType({})  # what is known of their training; see `sources.about_run`
    timm: TimmPreprocessing | None = None  # from timm's config.json, if that lies beside them
    normalisation: state_dicts.Normalisation | None = None  # from a PyTorch network's buffers, if it has them
    notes: tuple[str, ...] = ()  # what users should know of how they were read


def read(source: str | os.PathLike[str], *, offline: bool = False, averaged: bool = True) -> StoredWeights:
    """Reads a safetensors file, a PyTorch checkpoint, a folder with a model.safetensors, or a file on Hugging Face.

    With `offline`, that is looked for only among those that were downloaded before. For `averaged`, and for the choice
    that may follow a checkpoint's name and a colon, see `state_dicts.find`.
    """
    place, choice = split_choice(os.fspath(source))
    if _is_torch_file(path := downloads.locate(place, offline)):
        found = from_checkpoint(torch_files.load(path), path, choice, averaged=averaged)
        return found._replace(timm=timm_preprocessing(path))
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            tensors, metadata = {name: file.get_tensor(name) for name in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except (safetensors.SafetensorError, OSError) as error:
        raise UserError(f"{path} is not a whole safetensors file ({error}).\nDownload or export it again.") from error
    if "arobust" not in metadata:
        return from_checkpoint(tensors, path, choice)._replace(timm=timm_preprocessing(path))
    if choice:
        raise UserError(f"{path} holds one network, so there is nothing to choose. Remove :{choice}.")
    about = json.loads(metadata["arobust"])
    files.check_version(about["format_version"], path)
    return StoredWeights(tensors, is_ours=True, about=about)


def split_choice(source: str) -> tuple[str, str]:
    """Splits "file.pt:state_dict_ema" into the file and the choice, which may be empty."""
    place, _, choice = source.rpartition(":")
    is_file = place.startswith(downloads.HUB_SCHEME) or Path(place).expanduser().is_file()
    return (place, choice) if is_file and not Path(source).expanduser().exists() else (source, "")


def read_baseline(baseline: Baseline, offline: bool) -> StoredWeights:
    """Reads an entry of RobustBench as that library does. The file's own normalisation overrules the table's."""
    found = read(downloads.of_baseline(baseline, offline), averaged=False)
    normalisation = found.normalisation or state_dicts.Normalisation(baseline.mean, baseline.std)
    about = {"model": baseline.model, "options": baseline.options}
    return found._replace(about=about, normalisation=normalisation, notes=())


def from_checkpoint(checkpoint: object, source: object, choice: str = "", *, averaged: bool = True) -> StoredWeights:
    """Returns the weights in a PyTorch state dict, or in a checkpoint that holds one. Messages call it `source`."""
    tensors, notes = state_dicts.find(checkpoint, source, choice, averaged=averaged)
    tensors, normalisation = state_dicts.unwrap(tensors, source)
    if about := torch_files.about(checkpoint):
        files.check_version(about["format_version"], source)
        normalisation = state_dicts.Normalisation(about["mean"], about["std"])
    return StoredWeights(tensors, False, about, normalisation=normalisation, notes=tuple(notes))


def _is_torch_file(path: Path) -> bool:
    """Tells PyTorch's files from safetensors by their first bytes, and raises for what a failed download leaves."""
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.\nCheck the path and its permissions.") from error
    if start[8:9] == b"{":  # A safetensors file has eight bytes of length, and then JSON.
        return False
    if start.lstrip().startswith(b"<"):
        raise UserError(
            f"{path} is a web page, not weights. Google Drive sends one for a large file, or when a quota is used up.\n"
            "Download the file again, with a browser or with gdown."
        )
    if start.startswith(b"version https://git-lfs"):
        raise UserError(f"{path} is a Git LFS pointer, not weights.\nRun `git lfs pull` in its repository.")
    return start.startswith(torch_files.FIRST_BYTES) or path.suffix in torch_files.SUFFIXES


def timm_preprocessing(path: Path) -> TimmPreprocessing | None:
    try:
        whole = json.loads(path.with_name("config.json").read_bytes())
        config = whole["pretrained_cfg"]
        # What is left out takes timm's defaults.
        size, crop = config.get("input_size", [224])[-1], config.get("crop_pct") or 0.875
        found = TimmPreprocessing(
            config["mean"],
            config["std"],
            size,
            config.get("interpolation", "bicubic"),
            crop,
            whole.get("architecture"),
            config.get("crop_mode"),
        )
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None
    return found if path.name in (downloads.HUB_FILE, "pytorch_model.bin") else None


def read_about(path: Path) -> dict[str, Any]:
    """Returns an export's metadata, or nothing if `path` is no readable export."""
    try:
        if torch_files.may_be_export(path):
            return torch_files.about(torch_files.load(path))
        with safetensors.safe_open(path, framework="numpy") as file:
            return dict(json.loads(file.metadata()["arobust"]))
    except (safetensors.SafetensorError, zipfile.BadZipFile, OSError, ValueError, KeyError, TypeError):
        return {}
