"""Writes a run's weights as arobust's own safetensors, or as the state dict of the network's PyTorch equivalent."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from arobust.errors import UserError
from arobust.models import equivalents, pytorch, zoo
from arobust.runs.directory import RunDirectory
from arobust.runtime import files
from arobust.weights import networks, sources, torch_files, weight_files

_OURS, _PYTORCHS = (".safetensors", ""), (".pt", ".pth")


def export(run: RunDirectory, path: Path, checkpoint: str | None) -> list[str]:
    """Writes the file in the format of its suffix, and returns any lines of Python that build a model from it."""
    if (suffix := path.suffix.lower()) not in _OURS + _PYTORCHS:
        raise UserError(
            f"export does not write {path.suffix} files. End --output in .safetensors for arobust, or in .pt for "
            "PyTorch.\ndocs/models.md shows the way from there to ONNX."
        )
    about = {"format_version": files.FORMAT_VERSION, **sources.about_run(run)}
    equivalent = equivalents.find(about["model"], len(about["class_names"]), about["image_size"], about["options"])
    if suffix in _PYTORCHS and not equivalent:
        raise UserError(
            f"PyTorch's libraries have no equivalent of {about['model']} with this run's options and image size.\n"
            "arobust.to_torch(arobust.load_model(workdir)) gives any network as a PyTorch module, with input gradients."
        )
    weights, about["step"] = networks.read_weights(run, checkpoint)
    tensors = {name: np.asarray(tensor, order="C") for name, tensor in weights.items()}
    if suffix in _OURS or not equivalent:
        _write(path, tensors, about, lambda: safetensors.numpy.save(tensors, metadata={"arobust": json.dumps(about)}))
        return []
    about |= {name: [float(str(value)) for value in tensors.pop(name)] for name in ("mean", "std")}
    inner = {name.removeprefix("network."): tensor for name, tensor in tensors.items()}
    state = pytorch.to_state_dict(inner, equivalent.names, zoo.find(about["model"]).family)
    _write(path, state, about, lambda: torch_files.saved(state, about, path))
    return [
        "import torch, torchvision",
        *(line for line in equivalent.lines if line != "import torchvision"),
        f"network.load_state_dict(torch.load({str(path)!r}, weights_only=True))",
        f"normalize = torchvision.transforms.Normalize({about['mean']}, {about['std']})",
        "model = torch.nn.Sequential(normalize, network).eval()",
    ]


def _write(path: Path, tensors: dict[str, np.ndarray], about: dict[str, Any], content: Callable[[], bytes]) -> None:
    """It replaces only a file with exactly these weights and classes, in whichever format version."""
    try:
        if path.exists():
            theirs = weight_files.read_about(path)
            is_same = all(theirs.get(key) == about.get(key) for key in ("class_names", "mean", "std"))
            found = weight_files.read(path).tensors if is_same else {}
            if not is_same or safetensors.numpy.save(found) != safetensors.numpy.save(tensors):
                raise UserError(f"{path} already exists. Choose another --output, or remove it.")
        path.parent.mkdir(parents=True, exist_ok=True)
        files.write_atomically(path, content())
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Choose another --output.") from error
