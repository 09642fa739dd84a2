"""Makes PyTorch compute in true float32, and leaves its settings and the user's module as they were."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

HALVES = (torch.float16, torch.bfloat16)


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """Keeps products and convolutions from rounding float32 to TF32 or bfloat16, as a GPU's convolutions do by default.

    PyTorch has two sets of switches, and refuses to read the older once the newer disagrees with it. So both are set.
    """
    backends, cudnn = torch.backends, torch.backends.cudnn
    has_newer = hasattr(cudnn, "conv")  # since PyTorch 2.9
    products = (backends.cuda.matmul, backends.mkldnn.matmul) if has_newer else ()
    with contextlib.ExitStack() as undo:
        with contextlib.suppress(RuntimeError):
            if cudnn.allow_tf32:
                undo.callback(setattr, cudnn, "allow_tf32", True)
                cudnn.allow_tf32 = False
        with contextlib.suppress(RuntimeError):
            if (earlier := torch.get_float32_matmul_precision()) != "highest":
                for switch in products:
                    undo.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
                undo.callback(torch.set_float32_matmul_precision, earlier)
                torch.set_float32_matmul_precision("highest")
        # Parents come first, so that a switch which only inherits its value is not touched.
        newer = (backends, cudnn, cudnn.conv, cudnn.rnn, backends.mkldnn.conv, *products) if has_newer else ()
        for switch in (each for each in newer if each.fp32_precision != "ieee"):
            undo.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
            switch.fp32_precision = "ieee"
        yield


def without_autocast(device: Any) -> contextlib.AbstractContextManager:
    is_on = torch.is_autocast_enabled() or torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if is_on else contextlib.nullcontext()


class OrdinaryTensors(torch.overrides.TorchFunctionMode):  # type: ignore[name-defined]
    """Undoes a module's own autocast, and copies tensors from `inference_mode`, which no backward pass can use.

    With `widens`, each operation also gets float32 in place of half precision, be it a tensor or a dtype.
    """

    def __init__(self, device: Any, *, widens: bool) -> None:
        super().__init__()
        self._device, self._widens = device, widens

    def __torch_function__(self, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._widens and function in (torch.Tensor.half, torch.Tensor.bfloat16):
            function = torch.Tensor.float
        arguments, keywords = self._ordinary(args), {key: self._ordinary(each) for key, each in (kwargs or {}).items()}
        with without_autocast(self._device):
            return function(*arguments, **keywords)

    def _ordinary(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._ordinary, value))
        if not isinstance(value, torch.Tensor):
            return torch.float32 if self._widens and isinstance(value, torch.dtype) and value in HALVES else value
        value = value.detach().clone() if value.is_inference() else value
        return value.float() if self._widens and value.dtype in HALVES else value
