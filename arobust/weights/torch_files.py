"""Opens the files that `torch.save` writes, without running any code that they hold."""

import re
import warnings
from pathlib import Path
from types import ModuleType

from arobust.errors import UserError
from arobust.runtime import failures

SUFFIXES = (".pt", ".pth", ".t7", ".bin", ".ckpt", ".pkl", ".tar")
# How the zip format and the older, plain pickle format begin.
FIRST_BYTES = (b"PK\x03\x04", b"\x80\x02")

# Before this release, a file could run code in spite of `weights_only`: CVE-2025-32434 until 2.6, and CVE-2026-24747
# until 2.10.
_OLDEST_TORCH = (2, 10)
_SAVE_AGAIN = (
    "If you trust the file, load it in the code that wrote it, and save only the weights: "
    "torch.save(model.state_dict(), 'weights.pt')."
)


def load(path: Path) -> object:
    """Returns the tensors and plain values in a checkpoint, on the CPU wherever they were saved from."""
    torch = _import_torch(path)
    try:
        # Its warnings mislead: one announces that it will run a TorchScript archive, which it then refuses.
        with path.open("rb") as file, warnings.catch_warnings(action="ignore", category=UserWarning):
            return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # PyTorch documents no limit to what a damaged file raises
        raise _refusal(path, error) from error


def _import_torch(path: Path) -> ModuleType:
    oldest = ".".join(map(str, _OLDEST_TORCH))
    try:
        import torch
    except (ImportError, OSError) as error:
        raise UserError(
            f"{path} is a PyTorch checkpoint, and reading one needs PyTorch ({failures.first_line(error)}).\n"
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
    if "TorchScript" in text:
        return UserError(f"{path} is a TorchScript archive, which holds code, so it is refused.\n{_SAVE_AGAIN}")
    return UserError(
        f"{path} is cut short or damaged, or is not a checkpoint that PyTorch can read without running code.\n"
        f"Download it again. {_SAVE_AGAIN}"
    )
