"""Reads and writes the files of `torch.save`. It never runs any code that they hold."""

import io
import json
import re
import warnings
import zipfile
from collections import OrderedDict
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from arobust.errors import UserError
from arobust.runtime import failures

SUFFIXES = (".pt", ".pth", ".t7", ".bin", ".ckpt", ".pkl", ".tar")
# How the zip format and the older, plain pickle format begin.
FIRST_BYTES = (b"PK\x03\x04", b"\x80\x02", b"\x80\x04", b"\x80\x05")

# Before this release, a file could run code in spite of `weights_only`: CVE-2025-32434 until 2.6, and CVE-2026-24747
# until 2.10.
_OLDEST_TORCH = (2, 10)
_SAVE_AGAIN = (
    "If you trust the file, load it in the code that wrote it, and save only the weights: "
    "torch.save(model.state_dict(), 'weights.pt')."
)
_ABOUT = "arobust"  # the key under which an export describes itself, in its state dict's `_metadata`


class _Ignored:
    """Stands in for a value beside the weights, so that not even a harmless class's own code runs."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


class _Dictionary:
    """Stands in for a subclass of `dict`, since PyTorch sets items only on the plain kinds."""

    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict()


class _Type:
    """Stands in for dill's way to name a built-in class, such as the base of a config."""

    def __new__(cls, *arguments: object) -> Any:
        return _Dictionary


# What training scripts save beside the weights: their arguments, scores, paths and configs.
_HARMLESS = {
    _Ignored: {
        "argparse": "Namespace",
        "builtins": "bool dict float int list object range slice str tuple",
        "datetime": "date datetime timedelta timezone",
        "dill._dill": "_create_array",
        "numpy": "dtype ndarray",
        "numpy._core.multiarray": "_reconstruct scalar",
        "numpy.core.multiarray": "_reconstruct scalar",
        "omegaconf.base": "ContainerMetadata Metadata",
        "omegaconf.dictconfig": "DictConfig",
        "omegaconf.listconfig": "ListConfig",
        "omegaconf.nodes": "AnyNode BooleanNode FloatNode IntegerNode PathNode StringNode",
        "pathlib": "PosixPath WindowsPath",
        "pathlib._local": "PosixPath WindowsPath",
        "pytorch_lightning.callbacks.early_stopping": "EarlyStopping",
        "pytorch_lightning.callbacks.model_checkpoint": "ModelCheckpoint",
        "types": "SimpleNamespace",
        "typing": "Any",
    },
    _Type: {"dill._dill": "_load_type"},  # MadryLab's library saves with dill.
    _Dictionary: {
        "collections": "defaultdict",
        "easydict": "EasyDict",
        "lightning.fabric.utilities.data": "AttributeDict",
        "lightning_fabric.utilities.data": "AttributeDict",
        "pytorch_lightning.utilities.parsing": "AttributeDict",
        "yacs.config": "CfgNode",
    },
}


def saved(state: dict[str, np.ndarray], about: dict[str, Any], path: Path) -> bytes:
    """Returns the file of a plain state dict. `about` goes where `load_state_dict` overlooks it."""
    torch = import_torch(path)
    tensors: Any = OrderedDict((name, torch.tensor(array)) for name, array in state.items())
    tensors._metadata = OrderedDict({"": {_ABOUT: json.dumps(about)}})
    torch.save(tensors, file := io.BytesIO())
    return file.getvalue()


def about(checkpoint: object) -> dict[str, Any]:
    """Returns what `saved` was told of this checkpoint, or nothing if another program wrote it."""
    return dict(json.loads(getattr(checkpoint, "_metadata", {}).get("", {}).get(_ABOUT, "{}")))


def may_be_export(path: Path) -> bool:
    """Returns quickly, and without PyTorch, whether `about` might find something in this file."""
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(_ABOUT.encode() in archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl"))


def load(path: Path) -> object:
    """Returns the tensors and plain values in a checkpoint, on the CPU wherever they were saved from."""
    torch = import_torch(path)
    stand_ins = {
        (stand_in, f"{module}.{name}")
        for stand_in, modules in _HARMLESS.items()
        for module, names in modules.items()
        for name in names.split()
    }
    try:
        # Its warnings mislead: one announces that it will run a TorchScript archive, which it then refuses.
        quiet = warnings.catch_warnings(action="ignore", category=UserWarning)
        with path.open("rb") as file, quiet, torch.serialization.safe_globals(list(stand_ins)):
            return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # PyTorch documents no limit to what a damaged file raises
        raise _refusal(path, error) from error


def import_torch(path: Path) -> ModuleType:
    oldest = ".".join(map(str, _OLDEST_TORCH))
    try:
        import torch
    except (ImportError, OSError) as error:
        raise UserError(
            f"{path} is a PyTorch checkpoint, which needs PyTorch ({failures.first_line(error)}).\n"
            f"Install it with `pip install 'torch>={oldest}'`. A build for the CPU is enough."
        ) from error
    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < _OLDEST_TORCH:
        raise UserError(
            f"{path} was not opened, since in PyTorch {torch.__version__} a checkpoint can run code however it is read."
            f"\nUpgrade with `pip install --upgrade 'torch>={oldest}'`."
        )
    return torch


def _refusal(path: Path, error: Exception) -> UserError:
    """Explains why PyTorch did not read a file. Its own message runs to many lines, and advises unsafe loading."""
    text = str(error)
    if named := re.search(r"GLOBAL (\S+)", text):
        return UserError(
            f"{path} holds Python objects besides tensors ({named[1][:80]}). Unpickling them could run code, so the "
            f"file is refused.\n{_SAVE_AGAIN}"
        )
    if "Unsupported operand 149" in text:  # FRAME, with which newer pickles begin
        return UserError(
            f"{path} was saved with pickle protocol 4 or later, which PyTorch cannot read without running code.\n"
            f"{_SAVE_AGAIN}"
        )
    if "TorchScript" in text:
        return UserError(f"{path} is a TorchScript archive, which holds code, so it is refused.\n{_SAVE_AGAIN}")
    return UserError(
        f"{path} is cut short or damaged, or is not a checkpoint that PyTorch can read without running code.\n"
        f"Download it again. {_SAVE_AGAIN}"
    )
