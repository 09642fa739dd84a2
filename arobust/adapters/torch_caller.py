"""Calls a PyTorch module in the way that it needs, which a few trial calls find out."""

import contextlib
import copy
from collections.abc import Mapping
from typing import Any

import torch

from arobust.adapters import mistakes, torch_precision
from arobust.adapters.ends import Ends
from arobust.adapters.torch_precision import HALVES, OrdinaryTensors
from arobust.errors import UserError


class TorchCaller:
    """Maps a tensor of NHWC pixels to float32 logits. Making one raises a UserError if the module cannot do that.

    Attributes:
        device: Where the module runs.
        classes: The number of its logits.
    """

    def __init__(self, module: Any, image_shape: tuple[int, ...], ends: Ends) -> None:
        weights = [each for each in (*module.parameters(), *module.buffers()) if each.is_floating_point()]
        self._module, self._image_shape, self._ends = module, image_shape, ends.with_batch(_exported_batch(module))
        self._dtype = torch.float64 if weights and weights[0].dtype == torch.float64 else torch.float32
        self._mode: contextlib.AbstractContextManager = contextlib.nullcontext()
        self._memory_format, self._takes_one = torch.contiguous_format, True
        self.device = weights[0].device if weights else torch.device("cpu")
        if not weights and torch.cuda.is_available() and not self._runs(2):  # A frozen module hides its weights.
            self.device = torch.device("cuda", torch.cuda.current_device())
        if any(each.dtype in HALVES for each in weights):
            self._use_ordinary_tensors(widens=True)
        shape = self._ends.batch or 2, image_shape[2], *image_shape[:2]
        with mistakes.explained_first_call(shape, is_pytorch=True), torch.no_grad():
            self.classes = self(self._gray(2)).shape[1]
        if isinstance(self._mode, contextlib.nullcontext) and self._keeps_unusual_tensors():
            self._use_ordinary_tensors(widens=False)
        # Convolutions are faster with the channels last in memory, but a module that calls `view` refuses that.
        self._memory_format = torch.channels_last
        self._memory_format = self._memory_format if self._runs(2) else torch.contiguous_format
        self._takes_one = self._runs(1)  # A `squeeze` would remove the batch's axis.

    def __call__(self, images: Any) -> Any:
        with torch_precision.without_autocast(self.device):
            logits = self._ends.around(self._logits, images.to(self.device, self._dtype), torch)
        return torch.cat([torch.zeros_like(logits), logits], 1) if logits.shape[1] == 1 else logits

    def kept_per_image(self) -> int:
        """Returns the bytes that each image adds to what the backward pass needs."""
        few, more = (sum(tensor.nbytes for tensor in self._kept(count)) for count in (2, 4))
        return (more - few) // 2

    def _logits(self, images: Any) -> Any:
        count = len(images)
        # A copy, since some modules normalise their input in place.
        given = (images if count > 1 or self._takes_one else images[[0, 0]]).permute(0, 3, 1, 2)
        with self._mode:
            output = self._module(given.clone(memory_format=self._memory_format))
        return _as_logits(output, len(given))[:count]

    def _gray(self, count: int) -> Any:
        return torch.full((count, *self._image_shape), 0.5)

    def _runs(self, count: int) -> bool:
        """Returns whether the module gives logits for so many images, and as many for each as it first did."""
        try:
            with torch.no_grad():
                classes = self(self._gray(count)).shape[1]
        except Exception:
            return False
        return classes == getattr(self, "classes", classes)

    def _kept(self, count: int) -> list[Any]:
        """Returns, without their values, the tensors that the backward pass needs for so many images."""
        kept, alone = [], copy.copy(self)
        alone._module = _without_wrapper(self._module)

        def note(tensor: Any) -> Any:
            kept.append(torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))
            return tensor.detach()

        with torch.inference_mode(False), torch.autograd.graph.saved_tensors_hooks(note, lambda same: same):
            alone(self._gray(count).requires_grad_())
        return kept

    def _keeps_unusual_tensors(self) -> bool:
        try:
            return any(tensor.dtype in HALVES for tensor in self._kept(2))
        except Exception as error:  # Any other is explained once an attack needs the gradient.
            return "inference" in str(error).lower()

    def _use_ordinary_tensors(self, *, widens: bool) -> None:
        self._module, self._mode = _without_wrapper(self._module), OrdinaryTensors(self.device, widens=widens)
        if isinstance(self._module, torch.jit.ScriptModule):  # It runs outside Python, and so outside the mode.
            with torch.inference_mode(False):
                self._module = copy.deepcopy(self._module).to(self._dtype)


def _without_wrapper(module: Any) -> Any:
    """Returns what `DataParallel` or `torch.compile` wraps. Hooks and modes do not reach through those."""
    inner = module.module if isinstance(module, torch.nn.DataParallel) else getattr(module, "_orig_mod", module)
    return module if inner is module else _without_wrapper(inner)


def _exported_batch(module: Any) -> int | None:
    """Returns the batch size to which `torch.export` has fixed the module, if it has."""
    nodes = module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ()
    examples = (node.meta.get("val") for node in nodes if node.op == "placeholder")
    return next((each.shape[0] for each in examples if each is not None and type(each.shape[0]) is int), None)


def _as_logits(output: Any, count: int) -> Any:
    """Returns a module's output for `count` images as float32 of shape (count, classes), or raises."""
    logits = output.get("logits", output) if isinstance(output, Mapping) else getattr(output, "logits", output)
    if isinstance(logits, list | tuple) and len(logits) == 1:
        [logits] = logits
    if torch.is_tensor(logits) and count == 1 and logits.ndim < 2:
        logits = logits.reshape(1, -1)
    if not torch.is_tensor(logits) or logits.shape[:1] != (count,) or sum(size > 1 for size in logits.shape[1:]) > 1:
        found = f"shape {tuple(logits.shape)}" if torch.is_tensor(logits) else f"a {type(logits).__name__}"
        raise UserError(
            f"For {count} images the model must return logits of shape ({count}, classes). It returned {found}.\n"
            "Wrap it in a module that returns the logits alone. If it takes only one batch size, set batch_size."
        )
    if not logits.is_floating_point():
        raise UserError(f"The model must return floating-point logits, not {logits.dtype}. Remove any final argmax.")
    return logits.reshape(count, -1).float()
