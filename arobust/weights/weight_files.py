"""Writes arobust's exports, and reads them and PyTorch's weights, from disk or from Hugging Face."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from arobust.errors import UserError
from arobust.runtime import failures, files, urls
from arobust.weights import state_dicts, torch_files

_HUB_FILE = "model.safetensors"


class MissingWeightsError(UserError):
    """The weights are not at the path or under the name that was given."""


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
    about: Mapping[str, Any] = MappingProxyType({})  # what arobust's own weights record; see `sources.about_run`
    timm: TimmPreprocessing | None = None  # from timm's config.json, if that lies beside them
    normalisation: state_dicts.Normalisation | None = None  # from a PyTorch network's buffers, if it has them
    notes: tuple[str, ...] = ()  # what users should know of how they were read


def write(path: Path, tensors: dict[str, Any], about: dict[str, Any]) -> None:
    """Writes an export, with `about` (see `sources.about_run`) as its metadata. It never replaces a different file."""
    about = {"format_version": files.FORMAT_VERSION, **about}
    arrays = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    content = safetensors.numpy.save(arrays, metadata={"arobust": json.dumps(about)})
    try:
        if path.exists() and not _is_export_of(path, arrays, about["class_names"]):
            raise UserError(f"{path} already exists. Choose another --output, or remove it.")
        path.parent.mkdir(parents=True, exist_ok=True)
        files.write_atomically(path, content)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Choose another --output.") from error


def _is_export_of(path: Path, arrays: dict[str, np.ndarray], names: list[str]) -> bool:
    """Returns whether the file holds exactly these weights and classes, in whichever format version."""
    return read_about(path).get("class_names") == names and safetensors.numpy.save(
        read(path).tensors
    ) == safetensors.numpy.save(arrays)


def read(source: str | os.PathLike[str], *, offline: bool = False) -> StoredWeights:
    """Reads a safetensors file, a PyTorch checkpoint, a folder with a model.safetensors, or a model on Hugging Face.

    With `offline`, such a model is looked for only among those that were downloaded before.
    """
    path = locate(os.fspath(source), offline)
    if _is_torch_file(path):
        return from_checkpoint(torch_files.load(path), path)._replace(timm=timm_preprocessing(path))
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            tensors, metadata = {name: file.get_tensor(name) for name in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except (safetensors.SafetensorError, OSError) as error:
        raise UserError(f"{path} is not a whole safetensors file ({error}).\nDownload or export it again.") from error
    if "arobust" not in metadata:
        tensors, normalisation = state_dicts.unwrap(tensors, path)
        return StoredWeights(tensors, is_ours=False, timm=timm_preprocessing(path), normalisation=normalisation)
    about = json.loads(metadata["arobust"])
    files.check_version(about["format_version"], path)
    return StoredWeights(tensors, is_ours=True, about=about)


def from_checkpoint(checkpoint: object, source: object) -> StoredWeights:
    """Returns the weights in a PyTorch state dict, or in a checkpoint that holds one. Messages call it `source`."""
    tensors, notes = state_dicts.find(checkpoint, source)
    tensors, normalisation = state_dicts.unwrap(tensors, source)
    return StoredWeights(tensors, is_ours=False, normalisation=normalisation, notes=notes)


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


def locate(source: str, offline: bool) -> Path:
    urls.refuse_url("The source of the weights", source)
    path, name = Path(source).expanduser(), re.sub(r"^hf[-_]hub:", "", source)
    if path.exists():
        return path / _HUB_FILE if path.is_dir() else path
    is_file_name = path.suffix in (".safetensors", *torch_files.SUFFIXES)
    if is_file_name or not re.fullmatch(r"\w[\w.-]*/[\w.-]+(@[\w.-]+)?", name) or path.parent.is_dir():
        raise MissingWeightsError(
            f"There are no weights at {source}. Give a safetensors or PyTorch file, a run, or a Hugging Face name."
        )
    return _download(name, offline)


def _download(name: str, offline: bool) -> Path:
    import huggingface_hub

    repository, _, revision = name.partition("@")
    pinned: dict[str, Any] = {"revision": revision} if revision else {}
    paths = []
    wanted = [_HUB_FILE, "config.json"] if name.startswith("timm/") else [_HUB_FILE]  # Both land in one folder.
    for file in wanted:
        try:
            paths.append(huggingface_hub.hf_hub_download(repository, file, local_files_only=offline, **pinned))
        except Exception as error:  # huggingface_hub passes on the errors of its HTTP library
            raise MissingWeightsError(
                f"{name} is not a local path, and its {file} could not be downloaded from Hugging Face "
                f"({failures.first_line(error)}).\nCheck the name, or download the file and give its path."
            ) from error
    return Path(paths[0])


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
    return found if path.name in (_HUB_FILE, "pytorch_model.bin") else None


def read_about(path: Path) -> dict[str, Any]:
    """Returns an export's metadata without reading its tensors, or nothing if `path` is no readable export."""
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            return dict(json.loads(file.metadata()["arobust"]))
    except (safetensors.SafetensorError, OSError, ValueError, KeyError, TypeError):
        return {}
