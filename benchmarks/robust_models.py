"""Loads three small CIFAR-10 networks that others trained to be robust, in plain JAX or plain PyTorch.

Their safetensors files use PyTorch's layouts. Each network is written once, over a few operations.
"""

import json
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from safetensors.numpy import load_file


class JaxOperations:
    """Implements the layers on NHWC arrays, with XLA's own convolutions, as a user would write them."""

    def __init__(self, path: Path) -> None:
        self.tensors: dict[str, Any] = load_file(path)

    def per_channel(self, name: str) -> Any:
        return self.tensors[name].reshape(-1)

    def conv(self, x: Any, name: str, stride: int = 1, padding: int = 1) -> Any:
        kernel, layout = self.tensors[f"{name}.weight"].transpose(2, 3, 1, 0), ("NHWC", "HWIO", "NHWC")
        x = jax.lax.conv_general_dilated(x, kernel, (stride,) * 2, [(padding,) * 2] * 2, dimension_numbers=layout)
        return x + self.tensors.get(f"{name}.bias", 0)

    def norm(self, x: Any, name: str) -> Any:
        mean, var, scale, bias = (self.tensors[f"{name}.{part}"] for part in _NORM_PARTS)
        return (x - mean) * (scale / (var + 1e-5) ** 0.5) + bias

    def dense(self, x: Any, name: str) -> Any:
        return x @ self.tensors[f"{name}.weight"].T + self.tensors[f"{name}.bias"]

    def relu(self, x: Any) -> Any:
        return jax.nn.relu(x)

    def flatten(self, x: Any) -> Any:
        return x.transpose(0, 3, 1, 2).reshape(len(x), -1)

    def average(self, x: Any) -> Any:
        return x.mean((1, 2))

    def halve_and_widen(self, x: Any) -> Any:
        return jnp.pad(x[:, ::2, ::2], ((0, 0), (0, 0), (0, 0), (0, x.shape[3])))


class TorchOperations(JaxOperations):
    """Implements the same layers on NCHW tensors."""

    def __init__(self, path: Path) -> None:
        import torch

        self.tensors = {name: torch.tensor(array) for name, array in load_file(path).items()}
        self.functional = torch.nn.functional

    def per_channel(self, name: str) -> Any:
        return self.tensors[name].reshape(-1, 1, 1)

    def conv(self, x: Any, name: str, stride: int = 1, padding: int = 1) -> Any:
        return self.functional.conv2d(
            x, self.tensors[f"{name}.weight"], self.tensors.get(f"{name}.bias"), stride, padding
        )

    def norm(self, x: Any, name: str) -> Any:
        return self.functional.batch_norm(x, *(self.tensors[f"{name}.{part}"] for part in _NORM_PARTS))

    def dense(self, x: Any, name: str) -> Any:
        return self.functional.linear(x, self.tensors[f"{name}.weight"], self.tensors[f"{name}.bias"])

    def relu(self, x: Any) -> Any:
        return x.relu()

    def flatten(self, x: Any) -> Any:
        return x.flatten(1)

    def average(self, x: Any) -> Any:
        return x.mean((2, 3))

    def halve_and_widen(self, x: Any) -> Any:
        return self.functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 0, x.shape[1]))


_NORM_PARTS = ("running_mean", "running_var", "weight", "bias")


def _cnn_a(op: JaxOperations, x: Any) -> Any:
    x = op.relu(op.conv(op.relu(op.conv(x, "0", 2)), "2", 2))
    return op.dense(op.relu(op.dense(op.flatten(x), "5")), "7")


def _resnet2b(op: JaxOperations, x: Any) -> Any:
    x = op.relu(op.conv(x, "conv1", 2))
    for block, stride in (("layer1.0", 2), ("layer1.1", 1)):
        branch = op.conv(op.relu(op.conv(x, f"{block}.conv1", stride)), f"{block}.conv2")
        x = op.relu(branch + (op.conv(x, f"{block}.shortcut.0", 2, 0) if stride == 2 else x))
    return op.dense(op.relu(op.dense(op.flatten(x), "linear1")), "linear2")


def _resnet20(op: JaxOperations, x: Any) -> Any:
    x = op.relu(op.norm(op.conv(x, "conv_1_3x3"), "bn_1"))
    for stage in (1, 2, 3):
        for index in range(3):
            block, stride = f"stage_{stage}.{index}", 2 if stage > 1 and index == 0 else 1
            branch = op.relu(op.norm(op.conv(x, f"{block}.conv_a", stride), f"{block}.bn_a"))
            branch = op.norm(op.conv(branch, f"{block}.conv_b"), f"{block}.bn_b")
            x = op.relu(branch + (op.halve_and_widen(x) if stride == 2 else x))
    return op.dense(op.average(x), "classifier")


NETWORKS = {"cnn_a_pgd_2px": _cnn_a, "resnet2b_pgd_2px": _resnet2b, "resnet20_pgd_8px": _resnet20}


def load(folder: Path, name: str) -> Callable[[Any], Any]:
    """Returns the classifier of pixels in [0, 1] that `folder` holds as `<name>.safetensors`."""
    return _classifier(JaxOperations(folder / f"{name}.safetensors"), name)


def _classifier(op: JaxOperations, name: str) -> Callable[[Any], Any]:
    return lambda images: NETWORKS[name](op, (images - op.per_channel("input_mean")) / op.per_channel("input_std"))


def load_module(folder: Path, name: str) -> Any:
    """Returns the same classifier as a `torch.nn.Module` of NCHW pixels."""
    import torch

    op = TorchOperations(folder / f"{name}.safetensors")
    op.tensors = {key: torch.nn.Parameter(tensor, requires_grad=False) for key, tensor in op.tensors.items()}
    module = torch.nn.Module()
    module.weights = torch.nn.ParameterList(op.tensors.values())
    module.forward = _classifier(op, name)
    return module.eval()


def reference_cases(folder: Path) -> list[dict[str, Any]]:
    """Returns what the authors' AutoAttack found on these networks: the index of each survivor, and its passes."""
    cases = json.loads((folder / "autoattack.json").read_text())
    return [case | {"eps": float(Fraction(case["eps"]))} for case in cases]
