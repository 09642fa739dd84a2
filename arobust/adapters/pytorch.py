"""Adapts a live PyTorch module. The attacks stay compiled JAX, and PyTorch is called between their steps.

A callback from inside the compiled step would be shorter, but it can deadlock, and it repeats the forward pass.
"""

import contextlib
import dataclasses
import functools
import logging
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.sharding import Mesh
from jax.tree_util import Partial

from arobust.adapters import feedback, mistakes, tensors
from arobust.adapters.classifier import Classifier, Memory
from arobust.adapters.feedback import Feedback
from arobust.adapters.pytorch_network import TorchNetwork
from arobust.errors import UserError
from arobust.runtime import devices, failures, shared_gpu, tuning

if TYPE_CHECKING:
    from arobust.adapters.torch_caller import TorchCaller

logger = logging.getLogger(__name__)


@dataclasses.dataclass(eq=False)
class TorchClassifier(Classifier):
    """Runs the module on its weights' device, in at least float32, and leaves their `.grad` as it is."""

    def __post_init__(self) -> None:
        self._torch, self._most_images, self._most_seen = sys.modules["torch"], sys.maxsize, 0
        tuning.reuse_freed_memory()

    @staticmethod
    def accepts(model: Any) -> bool:
        return "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module | TorchNetwork)

    @staticmethod
    def storable(model: Any) -> TorchNetwork:
        return model if isinstance(model, TorchNetwork) else TorchNetwork.of(_in_mode(model, training=False))

    @staticmethod
    def original(model: Any) -> Any:
        return model.synchronised() if isinstance(model, TorchNetwork) else model

    @staticmethod
    @contextlib.contextmanager
    def evaluation_mode(model: Any) -> Iterator[None]:
        modes = {layer: layer.training for layer in model.modules() if hasattr(layer, "training")}
        shared_gpu.start_without_reserving()
        try:
            _in_mode(model, training=False)
            with jax.default_device(jax.devices("cpu")[0]), sys.modules["torch"].inference_mode(False):
                yield
        finally:
            _in_mode(model, training=modes.get(model, False))
            for layer, was_training in modes.items():
                layer.training = was_training

    @staticmethod
    def place(weights: Any) -> Any:
        return weights

    take_images = staticmethod(tensors.channels_last)

    @property
    def classes(self) -> int:
        return self._caller.classes

    @functools.cached_property
    def mesh(self) -> Mesh:
        return devices.data_mesh([tensors.jax_device(self._caller.device)])

    @property
    def is_on_cpu(self) -> bool:
        return self._caller.device.type == "cpu"

    def describe_devices(self) -> str:
        device = self._caller.device
        return f"1 x {self._torch.cuda.get_device_name(device) if device.type == 'cuda' else device.type}"

    def memory(self) -> Memory | None:
        cuda, device = self._torch.cuda, self._caller.device
        if device.type != "cuda":
            return None
        free = cuda.mem_get_info(device)[0] + cuda.memory_reserved(device) - cuda.memory_allocated(device)
        with self._generators_kept():
            return Memory(free, self._caller.kept_per_image())

    def logits(self, pixels: np.ndarray, examples: np.ndarray) -> np.ndarray:
        images, logits = self._torch.tensor(pixels), np.empty((len(pixels), self.classes), np.float32)

        def classify(rows: np.ndarray) -> None:
            logits[rows] = tensors.to_numpy(self._caller(images[self._padded(rows)]))[: len(rows)]

        with self._at_highest(), self._torch.no_grad():
            if not self.randomised:
                self._in_parts(classify, np.arange(len(pixels)))
            # One image at a time, since PyTorch has one stream of random numbers for a whole batch.
            for row, example in enumerate(examples if self.randomised else ()):
                with self._seeded(zlib.crc32(f"verdict {self.seed} {example}".encode())):
                    classify(np.array([row]))
        return logits

    def query(self, loss: Partial, points: Any, with_gradient: bool, rows: np.ndarray, keys: Any = None) -> Feedback:
        seeded = contextlib.nullcontext() if keys is None else self._seeded(zlib.crc32(np.asarray(keys).tobytes()))
        with seeded, self._at_highest() if self.searches_at_highest else contextlib.nullcontext():
            return self._feedback(loss, points, with_gradient, rows)

    def probe(self, loss: Partial, points: np.ndarray, with_gradient: bool) -> Feedback:
        placed = devices.put(points, devices.batched(self.mesh))
        with self._seeded(0), self._at_highest():
            return self._feedback(loss, placed, with_gradient, np.arange(len(points)))

    @functools.cached_property
    def _caller(self) -> "TorchCaller":
        from arobust.adapters.torch_caller import TorchCaller

        with self._generators_kept():
            return TorchCaller(self.original(self.model), self.shape[1:], self.ends)

    def _feedback(self, loss: Partial, points: jax.Array, with_gradient: bool, rows: np.ndarray) -> Feedback:
        """Runs the module on the `rows` alone. The gradient's other rows hold anything, so that they cost nothing."""
        torch, home = self._torch, self.mesh.devices.flat[0]

        def attack(part: np.ndarray) -> None:
            taken = torch.from_numpy(self._padded(part))
            images = batch.index_select(0, taken.to(batch.device)).requires_grad_(with_gradient)
            with mistakes.explained_pytorch_gradient() if with_gradient else torch.no_grad():
                output = self._caller(images)[: len(part)]
                logits[part] = output.detach().to(batch.device)
                found[:] = [_loss_program(self.mesh)(loss, tensors.to_jax(logits.clone(), home), with_gradient)]
                if with_gradient:
                    outer = tensors.to_tensor(found[0].gradient)[part].to(output.device)
                    gradient[part] = _pull_back(output, images, outer)[: len(part)]

        with torch.inference_mode(False):
            batch, found = tensors.to_tensor(points), list[Feedback]()
            logits, gradient = batch.new_zeros(len(batch), self.classes), torch.empty_like(batch)
            self._in_parts(attack, rows)
        return found[0]._replace(gradient=tensors.to_jax(gradient, home) if with_gradient else None)

    def _in_parts(self, work: Callable[[np.ndarray], None], rows: np.ndarray) -> None:
        """Does the work on all the rows. Whenever memory runs out, it takes half as many at a time from then on."""
        while len(part := rows[: self._most_images]):
            try:
                work(part)
                rows = rows[len(part) :]
            except RuntimeError as error:
                if not failures.is_out_of_memory(error):
                    raise
                if len(part) == 1:
                    raise UserError(
                        f"Memory ran out on a single image: {failures.first_line(error)}\n"
                        "Free some on the module's device, or move it to a larger one."
                    ) from error
                self._most_images = 2 ** ((len(part) - 1).bit_length() - 1)
                logger.warning("Memory ran out, so the module now gets %d images at a time.", self._most_images)

    def _padded(self, rows: np.ndarray) -> np.ndarray:
        """Repeats rows up to a power of two on an accelerator, since cuDNN plans anew for each batch size."""
        self._most_seen = max(self._most_seen, len(rows))  # Padding never makes a batch the largest.
        return rows if self.is_on_cpu else np.resize(rows, min(2 ** (len(rows) - 1).bit_length(), self._most_seen))

    def _generators_kept(self) -> contextlib.AbstractContextManager:
        cuda = self._torch.cuda
        return self._torch.random.fork_rng(devices=range(cuda.device_count()) if cuda.is_initialized() else [])

    @contextlib.contextmanager
    def _seeded(self, seed: int) -> Iterator[None]:
        """Makes the module's random draws follow from `seed`, and afterwards restores PyTorch's generators."""
        torch, device = self._torch, self._caller.device
        accelerator = {} if device.type == "cpu" else {"devices": [device], "device_type": device.type}
        with torch.random.fork_rng(**accelerator or {"devices": []}):
            (torch.manual_seed if accelerator else torch.default_generator.manual_seed)(seed)
            yield

    def _at_highest(self) -> contextlib.AbstractContextManager:
        from arobust.adapters import torch_precision

        return torch_precision.without_tf32()


def _in_mode(module: Any, *, training: bool) -> Any:
    """Sets the module's mode. What `torch.export` or `torch.jit.freeze` has made keeps the one that it was made in."""
    try:
        if hasattr(module, "training"):
            module.train(training)
    except NotImplementedError:
        for child in module.children():
            _in_mode(child, training=training)
    return module


def _pull_back(logits: Any, images: Any, outer: Any) -> Any:
    # Given `outer` as an argument, PyTorch would import SymPy to compare the shapes, which takes a second.
    grad, total = sys.modules["torch"].autograd.grad, (logits * outer).sum()
    if not total.requires_grad or (gradient := grad(total, images, allow_unused=True)[0]) is None:
        raise mistakes.no_gradient("its logits are not connected to its input", is_pytorch=True)
    return gradient


@functools.cache
def _loss_program(mesh: Mesh) -> Callable[[Partial, jax.Array, bool], Feedback]:
    """Returns the program that gives the loss, and if asked its gradient with respect to the logits."""
    of_logits = functools.partial(feedback.query, lambda same: same)
    return devices.compile_for(mesh, of_logits, is_minor=True, static_argnums=2)
