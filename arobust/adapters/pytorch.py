"""Adapts a live PyTorch module. The attacks stay compiled JAX on one CPU device, and PyTorch is called between steps.

A callback from inside the compiled step would be shorter, but it can deadlock, and it repeats the forward pass.
"""

import contextlib
import dataclasses
import functools
import sys
import zlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jax.tree_util import Partial

from arobust.adapters import feedback, mistakes
from arobust.adapters.classifier import Classifier, Memory
from arobust.adapters.feedback import Feedback
from arobust.adapters.pytorch_network import TorchNetwork
from arobust.adapters.tensors import channels_last, is_tensor, to_numpy
from arobust.errors import UserError
from arobust.runtime import devices


@dataclasses.dataclass(eq=False)
class TorchClassifier(Classifier):
    """Runs the module on the device and in the precision that its weights have, and leaves their `.grad` as it is."""

    def __post_init__(self) -> None:
        self._torch, self._module = sys.modules["torch"], self.original(self.model)
        weights = [each for each in (*self._module.parameters(), *self._module.buffers()) if each.is_floating_point()]
        self._device = weights[0].device if weights else self._torch.device("cpu")
        self._dtype = weights[0].dtype if weights else self._torch.float32
        self._memory_format = self._torch.contiguous_format

    @staticmethod
    def accepts(model: Any) -> bool:
        return "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module | TorchNetwork)

    @staticmethod
    def storable(model: Any) -> TorchNetwork:
        return model if isinstance(model, TorchNetwork) else TorchNetwork.of(model.eval())

    @staticmethod
    def original(model: Any) -> Any:
        return model.synchronised() if isinstance(model, TorchNetwork) else model

    @staticmethod
    @contextlib.contextmanager
    def evaluation_mode(model: Any) -> Iterator[None]:
        modes = [(layer, layer.training) for layer in model.modules()]
        model.eval()
        try:
            yield
        finally:
            model.train(modes[0][1])
            for layer, was_training in modes:
                layer.training = was_training

    take_images = staticmethod(channels_last)

    @functools.cached_property
    def classes(self) -> int:
        pixels = np.full((2, *self.shape[1:]), 0.5, np.float32)
        with self._seeded(0):
            with mistakes.explained_first_call((2, self.shape[3], *self.shape[1:3]), is_pytorch=True):
                classes = self._logits(pixels).shape[1]
            # Convolutions are faster with the channels last in memory, but a module that calls `view` refuses that.
            self._memory_format = self._torch.channels_last
            try:
                self._logits(pixels)
            except RuntimeError:
                self._memory_format = self._torch.contiguous_format
        return classes

    @functools.cached_property
    def mesh(self) -> Mesh:
        return devices.data_mesh(jax.devices("cpu")[:1])

    def memory(self) -> Memory | None:
        if self._device.type != "cuda":
            return None
        return Memory(self._torch.cuda.mem_get_info(self._device)[1], self.kept_per_image())

    def logits(self, pixels: np.ndarray, examples: np.ndarray) -> np.ndarray:
        def alone(image: np.ndarray, example: int) -> np.ndarray:
            with self._seeded(zlib.crc32(f"verdict {self.seed} {example}".encode())):
                return self._logits(image[None])

        with self._at_highest():
            # One image at a time, since PyTorch has one stream of random numbers for a whole batch.
            return np.concatenate(list(map(alone, pixels, examples))) if self.randomised else self._logits(pixels)

    def query(self, loss: Partial, points: Any, with_gradient: bool, rows: np.ndarray, keys: Any = None) -> Feedback:
        seeded = contextlib.nullcontext() if keys is None else self._seeded(zlib.crc32(np.asarray(keys).tobytes()))
        with seeded, self._at_highest() if self.searches_at_highest else contextlib.nullcontext():
            return self._feedback(loss, np.asarray(points), with_gradient, rows)

    def probe(self, loss: Partial, points: np.ndarray, with_gradient: bool) -> Feedback:
        with self._seeded(0), self._at_highest():
            return self._feedback(loss, points, with_gradient, np.arange(len(points)))

    def kept_per_image(self) -> int:
        """Returns the bytes that each image adds to what the backward pass needs."""

        def kept(count: int) -> int:
            sizes: list[int] = []

            def count_and_keep(tensor: Any) -> Any:
                sizes.append(tensor.nbytes)
                return tensor.detach()

            with self._seeded(0), self._torch.autograd.graph.saved_tensors_hooks(count_and_keep, lambda same: same):
                self._recorded(np.full((count, *self.shape[1:]), 0.5, np.float32))
            return sum(sizes)

        return (kept(4) - kept(2)) // 2

    def _feedback(self, loss: Partial, points: np.ndarray, with_gradient: bool, rows: np.ndarray) -> Feedback:
        """Runs the module on the `rows` alone. The others get zeros as their logits and gradient."""

        def padded(values: np.ndarray) -> np.ndarray:
            whole = np.zeros((len(points), *values.shape[1:]), np.float32)
            whole[rows] = values
            return whole

        if not with_gradient:
            return _loss_of_logits(loss, padded(self._logits(points[rows])), False)
        images, logits = self._recorded(points[rows])
        found, gradient = _loss_of_logits(loss, padded(to_numpy(logits)), True), None
        if logits.requires_grad:
            with self._torch.inference_mode(False):
                outer = self._torch.tensor(np.asarray(found.gradient)[rows], dtype=logits.dtype, device=logits.device)
                [gradient] = self._torch.autograd.grad(logits, images, outer, allow_unused=True)
        if gradient is None:
            raise mistakes.no_gradient("its logits are not connected to its input", is_pytorch=True)
        return found._replace(gradient=padded(to_numpy(gradient.permute(0, 2, 3, 1))))

    def _logits(self, pixels: np.ndarray) -> np.ndarray:
        with self._torch.no_grad():
            return to_numpy(self._forward(self._to_tensor(pixels)))

    def _recorded(self, pixels: np.ndarray) -> tuple[Any, Any]:
        """Returns the tensors of the images and of their logits, ready for a backward pass."""
        with self._torch.inference_mode(False), self._torch.enable_grad():
            images = self._to_tensor(pixels).requires_grad_()
            return images, self._forward(images)

    @contextlib.contextmanager
    def _seeded(self, seed: int) -> Iterator[None]:
        """Makes the module's random draws follow from `seed`, and afterwards restores PyTorch's generators."""
        torch, device = self._torch, self._device
        accelerator = {} if device.type == "cpu" else {"devices": [device], "device_type": device.type}
        with torch.random.fork_rng(**accelerator or {"devices": []}):
            (torch.manual_seed if accelerator else torch.default_generator.manual_seed)(seed)
            yield

    @contextlib.contextmanager
    def _at_highest(self) -> Iterator[None]:
        """Keeps a GPU from multiplying float32 as TF32, as PyTorch's convolutions do by default."""
        backends, applies = self._torch.backends, self._device.type == "cuda"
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

    def _to_tensor(self, pixels: np.ndarray) -> Any:
        images = self._torch.tensor(pixels, dtype=self._dtype, device=self._device).permute(0, 3, 1, 2)
        return images.clone(memory_format=self._memory_format)

    def _forward(self, images: Any) -> Any:
        if self.ends.size:
            large = self.ends.before(images.permute(0, 2, 3, 1), self._torch).permute(0, 3, 1, 2)
            images = large.contiguous(memory_format=self._memory_format)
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
        logits = self.ends.after(logits.reshape(len(images), -1).float(), self._torch)
        return self._torch.cat([self._torch.zeros_like(logits), logits], 1) if logits.shape[1] == 1 else logits


@functools.partial(jax.jit, static_argnums=2)
def _loss_of_logits(loss: Partial, logits: jax.Array, with_gradient: bool) -> Feedback:
    """Returns the loss, and its gradient with respect to the logits."""
    return feedback.query(lambda same: same, loss, logits, with_gradient)
