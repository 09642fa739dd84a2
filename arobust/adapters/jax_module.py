"""Defines the PyTorch module that `to_torch` returns."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax.tree_util import Partial

from arobust.adapters import modules, tensors
from arobust.adapters.jax_classifier import in_float32
from arobust.errors import UserError
from arobust.runtime import devices


class JaxModule(torch.nn.Module):  # type: ignore[name-defined]
    """Runs a JAX classifier on NCHW tensors."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.function, self.is_built_in = in_float32(model), modules.is_built_in(model)
        # Attack libraries learn a model's device from its first parameter.
        self.anchor = torch.nn.Parameter(torch.zeros(0), requires_grad=False)
        self.eval()

    def forward(self, images: Any) -> Any:
        if images.ndim != 4 or images.shape[1] > 4 or not images.is_floating_point():
            raise UserError(
                f"The module takes floats of shape (batch, channels, height, width), not {images.dtype} of shape "
                f"{tuple(images.shape)}."
            )
        # Attacks drop the images that they have broken, and JAX compiles for each batch size.
        padding = images.new_zeros(2 ** max(len(images) - 1, 1).bit_length() - len(images), *images.shape[1:])
        padded = torch.cat([images, padding]).float()
        return _Call.apply(padded, self.function, self.is_built_in)[: len(images)]


class _Call(torch.autograd.Function):  # type: ignore[name-defined]
    @staticmethod
    def forward(context: Any, images: Any, function: Partial, is_built_in: bool) -> Any:
        context.device = jax.local_devices()[0]
        forward, with_pull_back, context.backward_program = _programs(context.device, is_built_in)
        pixels = tensors.to_jax(images.permute(0, 2, 3, 1), context.device)
        if context.needs_input_grad[0]:
            logits, context.pull_back = with_pull_back(function, pixels)
        else:
            logits = forward(function, pixels)
        return tensors.to_tensor(logits).to(images.device, copy=True)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, outer: Any) -> tuple[Any, None, None]:
        [gradient] = context.backward_program(context.pull_back, tensors.to_jax(outer, context.device))
        # Contiguous, as a PyTorch layer's would be, since attack libraries call `view` on it.
        gradient = tensors.to_tensor(gradient).permute(0, 3, 1, 2).clone(memory_format=torch.contiguous_format)
        return gradient.to(outer.device), None, None


@functools.cache
def _programs(device: jax.Device, is_built_in: bool) -> list[Any]:
    def forward(function: Partial, images: jax.Array) -> jax.Array:
        return function(images).astype(jnp.float32)

    def with_pull_back(function: Partial, images: jax.Array) -> Any:
        return jax.vjp(functools.partial(forward, function), images)

    options = devices.compiler_options(devices.data_mesh([device]), alone=True, built_in=is_built_in)
    programs = forward, with_pull_back, lambda pull_back, outer: pull_back(outer)
    return [jax.jit(jax.default_matmul_precision("highest")(each), compiler_options=options) for each in programs]
