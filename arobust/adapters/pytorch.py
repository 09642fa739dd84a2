"""Calls a live PyTorch module on NumPy images. PyTorch is imported only once a user has passed such a module."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from arobust.adapters import mistakes
from arobust.errors import UserError

# Takes the loss's gradient with respect to the logits, and returns that with respect to the images.
PullBack = Callable[[np.ndarray], np.ndarray]


def is_module(model: object) -> bool:
    return "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module)


def is_tensor(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def to_numpy(value: Any) -> Any:
    """Returns a tensor from any device as a NumPy array, and anything else as it is."""
    if not is_tensor(value):
        return value
    # NumPy has no bfloat16.
    return (value.float() if value.is_floating_point() else value).numpy(force=True)


@contextlib.contextmanager
def evaluation_mode(module: Any) -> Iterator[None]:
    """Puts a module in evaluation mode, and afterwards gives each of its layers back the mode that it had."""
    modes = [(layer, layer.training) for layer in module.modules()]
    module.eval()
    try:
        yield
    finally:
        module.train(modes[0][1])
        for layer, was_training in modes:
            layer.training = was_training


class TorchClassifier:
    """Gives a module's logits and input gradients, on the device and in the precision that its weights have.

    It takes no gradient of the weights, so their `.grad` stays as it is.
    """

    def __init__(self, module: Any) -> None:
        import torch

        self._torch, self._module = torch, module
        weights = [each for each in (*module.parameters(), *module.buffers()) if each.is_floating_point()]
        self._device = weights[0].device if weights else torch.device("cpu")
        self._dtype = weights[0].dtype if weights else torch.float32
        self._memory_format = torch.contiguous_format

    def count_classes(self, shape: tuple[int, ...]) -> int:
        """Calls the module for the first time, on NHWC images of this shape, and returns its number of logits."""
        pixels = np.full((2, *shape[1:]), 0.5, np.float32)
        with self.seeded(0):
            with mistakes.explained_first_call((2, shape[3], *shape[1:3]), is_pytorch=True):
                classes = self.logits(pixels).shape[1]
            # Convolutions are faster with the channels last in memory, but a module that calls `view` refuses that.
            self._memory_format = self._torch.channels_last
            try:
                self.logits(pixels)
            except RuntimeError:
                self._memory_format = self._torch.contiguous_format
        return classes

    def logits(self, pixels: np.ndarray) -> np.ndarray:
        with self._torch.no_grad():
            return to_numpy(self._forward(self._to_tensor(pixels)))

    def logits_and_pull_back(self, pixels: np.ndarray) -> tuple[np.ndarray, PullBack]:
        """Returns the logits, and a function that finishes the backward pass. That function can be called once."""
        torch = self._torch
        with torch.inference_mode(False), torch.enable_grad():
            images = self._to_tensor(pixels).requires_grad_()
            logits = self._forward(images)

        def pull_back(cotangent: np.ndarray) -> np.ndarray:
            gradient = None
            if logits.requires_grad:
                with torch.inference_mode(False):
                    outer = torch.tensor(cotangent, dtype=logits.dtype, device=logits.device)
                    [gradient] = torch.autograd.grad(logits, images, outer, allow_unused=True)
            if gradient is None:
                raise mistakes.no_gradient("its logits are not connected to its input", is_pytorch=True)
            return to_numpy(gradient.permute(0, 2, 3, 1))

        return to_numpy(logits), pull_back

    @contextlib.contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """Makes the module's random draws follow from `seed`, and afterwards restores PyTorch's generators."""
        torch, device = self._torch, self._device
        accelerator = {} if device.type == "cpu" else {"devices": [device], "device_type": device.type}
        with torch.random.fork_rng(**accelerator or {"devices": []}):
            (torch.manual_seed if accelerator else torch.default_generator.manual_seed)(seed)
            yield

    @contextlib.contextmanager
    def at_highest(self, wanted: bool = True) -> Iterator[None]:
        """Keeps a GPU from multiplying float32 as TF32, as PyTorch's convolutions do by default."""
        backends, applies = self._torch.backends, wanted and self._device.type == "cuda"
        matmul = backends.cuda.matmul
        with contextlib.ExitStack() as undo:
            for old, new in ((matmul, matmul), (backends.cudnn, backends.cudnn.conv)) if applies else ():
                value: bool | str
                # PyTorch has two sets of switches, and refuses to read the older once the newer disagrees with it.
                try:
                    switch, name, earlier, value = old, "allow_tf32", old.allow_tf32, False
                except RuntimeError:
                    switch, name, earlier, value = new, "fp32_precision", new.fp32_precision, "ieee"
                undo.callback(setattr, switch, name, earlier)
                setattr(switch, name, value)
            yield

    def gpu_memory(self) -> int | None:
        """Returns the bytes of the module's CUDA device, or None if it is on another."""
        return self._torch.cuda.mem_get_info(self._device)[1] if self._device.type == "cuda" else None

    def kept_per_image(self, image_shape: tuple[int, ...]) -> int:
        """Returns the bytes that each image adds to what the backward pass needs."""

        def kept(count: int) -> int:
            sizes: list[int] = []

            def count_and_keep(tensor: Any) -> Any:
                sizes.append(tensor.nbytes)
                return tensor.detach()

            with self.seeded(0), self._torch.autograd.graph.saved_tensors_hooks(count_and_keep, lambda same: same):
                self.logits_and_pull_back(np.full((count, *image_shape), 0.5, np.float32))
            return sum(sizes)

        return (kept(4) - kept(2)) // 2

    def _to_tensor(self, pixels: np.ndarray) -> Any:
        images = self._torch.tensor(pixels, dtype=self._dtype, device=self._device).permute(0, 3, 1, 2)
        return images.clone(memory_format=self._memory_format)

    def _forward(self, images: Any) -> Any:
        # A copy, since some modules normalise their input in place.
        output = self._module(images.clone() if images.requires_grad else images)
        logits = getattr(output, "logits", output)  # as the `transformers` library returns them
        if not is_tensor(logits) or logits.ndim not in (1, 2) or len(logits) != len(images):
            found = f"shape {tuple(logits.shape)}" if is_tensor(logits) else f"a {type(logits).__name__}"
            raise UserError(
                f"For {len(images)} images the model must return logits of shape ({len(images)}, classes). It returned "
                f"{found}.\nWrap it in a module that returns the logits alone."
            )
        if not logits.is_floating_point():
            raise UserError(
                f"The model must return floating-point logits, not {logits.dtype}. Remove any final argmax."
            )
        logits = logits.reshape(len(images), -1)
        return self._torch.cat([self._torch.zeros_like(logits), logits], 1) if logits.shape[1] == 1 else logits
