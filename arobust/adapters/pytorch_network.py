"""Lets a run store, hash and analyse the weights of a PyTorch module, as it does those of an NNX one."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from flax import nnx

from arobust.adapters.classifier import WrappedNetwork
from arobust.adapters.tensors import is_tensor, to_numpy


class TorchNetwork(WrappedNetwork):
    """Wraps a PyTorch module and its state dict. Make one with `TorchNetwork.of`."""

    def __init__(self, module: Any, state: dict[str, nnx.Variable]) -> None:
        self.module, self.state = module, nnx.data(state)

    @classmethod
    def of(cls, module: Any) -> "TorchNetwork":
        parameters = dict(module.named_parameters())  # which names a tied weight only once
        state = {
            name: (nnx.Param if name in parameters else nnx.Variable)(_copy(tensor))
            for name, tensor in module.state_dict().items()
            if is_tensor(tensor)
        }
        return cls(module, state)

    def synchronised(self) -> Any:
        """Returns the module, after giving it any variables that have been set since, as by restoring a run."""
        import torch

        for name, tensor in self.module.state_dict().items():
            # Equal ones are left alone, since the copy of a float64 weight is rounded.
            if name in self.state and not np.array_equal(self.state[name][...], _copy(tensor), True):
                with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                    tensor.copy_(torch.tensor(np.asarray(self.state[name][...])))
        return self.module

    def kernels(self) -> Iterator[tuple[str, str, np.ndarray]]:
        import torch

        layers = dict(self.module.named_modules())
        for path, layer in layers.items():
            owner = type(layers[path.rpartition(".")[0]]).__name__
            names = ["in_proj_weight"] if isinstance(layer, torch.nn.MultiheadAttention) else []
            names += ["weight"] if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d) else []
            for name in (f"{path}.{name}".lstrip(".") for name in names):
                if name in self.state:
                    weight = np.asarray(self.state[name][...])
                    owner = "attention" if name.endswith("in_proj_weight") else owner
                    yield name, owner, weight.transpose(2, 3, 1, 0) if weight.ndim == 4 else weight.T


def _copy(tensor: Any) -> np.ndarray:
    """Returns the tensor in JAX's types, but in NumPy, so that it takes no memory on JAX's accelerator."""
    array = to_numpy(tensor)
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype))
