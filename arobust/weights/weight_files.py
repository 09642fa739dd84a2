"""Weights as safetensors: ours, or a PyTorch network's from a file or from Hugging Face."""

import json
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from arobust.errors import UserError
from arobust.runtime import files

_PICKLES = (".pt", ".pth", ".bin", ".ckpt", ".pkl", ".tar")
_HUB_FILE = "model.safetensors"


class Stored(NamedTuple):
    """`class_names` are known for our own weights, and `statistics`, the (mean, deviation), for timm's."""

    tensors: dict[str, np.ndarray]
    is_ours: bool
    class_names: list[str] | None = None
    statistics: tuple[Any, Any] | None = None


def write(path: Path, tensors: dict[str, Any], model: str, image_size: int, class_names: list[str]) -> None:
    about = {
        "format_version": files.FORMAT_VERSION,
        "model": model,
        "image_size": image_size,
        "class_names": class_names,
    }
    arrays = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    content = safetensors.numpy.save(arrays, metadata={"arobust": json.dumps(about)})
    try:
        if path.exists() and path.read_bytes() != content:
            raise UserError(f"{path} already exists. Choose another --output, or remove it.")
        path.parent.mkdir(parents=True, exist_ok=True)
        files.write_atomically(path, content)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Choose another --output.") from error


def read(source: str | os.PathLike[str]) -> Stored:
    path = _locate(os.fspath(source))
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            tensors, metadata = {name: file.get_tensor(name) for name in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except (safetensors.SafetensorError, OSError) as error:
        raise UserError(f"{path} is not a whole safetensors file ({error}).\nDownload or export it again.") from error
    if "arobust" not in metadata:
        return Stored(tensors, is_ours=False, statistics=_timm_statistics(path))
    about = json.loads(metadata["arobust"])
    files.check_version(about["format_version"], path)
    return Stored(tensors, is_ours=True, class_names=about["class_names"])


def _locate(source: str) -> Path:
    path, name = Path(source).expanduser(), re.sub(r"^hf[-_]hub:", "", source)
    if path.suffix in _PICKLES:
        raise UserError(
            f"{source} is a pickle, which could run code, so arobust does not open it. Convert it with PyTorch:\n"
            "safetensors.torch.save_file(torch.load(path, weights_only=True), 'weights.safetensors')"
        )
    if path.exists():
        return path / _HUB_FILE if path.is_dir() else path
    if path.suffix == ".safetensors" or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) or path.parent.is_dir():
        raise UserError(f"There are no weights at {source}. Give a safetensors file, a run, or a Hugging Face name.")
    return _download(name)


def _download(name: str) -> Path:
    import huggingface_hub

    try:
        path = huggingface_hub.hf_hub_download(name, _HUB_FILE)
        if name.startswith("timm/"):
            huggingface_hub.hf_hub_download(name, "config.json")  # lands beside the weights
    except Exception as error:  # the client lets those of its HTTP library through
        raise UserError(
            f"{name} is not a local path, and its {_HUB_FILE} could not be had from Hugging Face "
            f"({type(error).__name__}).\nCheck the name, or download the file and give its path."
        ) from error
    return Path(path)


def _timm_statistics(path: Path) -> tuple[Any, Any] | None:
    """timm keeps a model's input normalisation in the `config.json` beside its `model.safetensors`."""
    try:
        config = json.loads(path.with_name("config.json").read_bytes())["pretrained_cfg"]
        return (config["mean"], config["std"]) if path.name == _HUB_FILE else None
    except (OSError, ValueError, KeyError, TypeError):
        return None
