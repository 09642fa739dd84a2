"""Defines the dense and the convolutional layer."""

import jax
from flax import nnx

from arobust.kernels import hoisting
from arobust.kernels.convolution import convolve
from arobust.kernels.geometry import Geometry, native
from arobust.kernels.products import matmul
from arobust.models.layers.fast_paths import HasFastPath
from arobust.models.layers.init import Scheme, pytorch_default
from arobust.models.layers.norms import BatchNorm


class Dense(nnx.Module):
    """Multiplies the last axis by a kernel of (inputs, outputs). On a feature map that is a 1x1 convolution."""

    def __init__(
        self, inputs: int, outputs: int, *, bias: bool = True, init: Scheme = pytorch_default, rngs: nnx.Rngs
    ) -> None:
        self.kernel, offsets = init(rngs, (inputs, outputs))
        self.bias = offsets if bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        return _add_bias(matmul(x, self.kernel[...].astype(x.dtype)), self.bias)


class Conv(HasFastPath):
    """Convolves a feature map with a square HWIO kernel.

    `padding` zeros go on every side, `size // 2` by default. Flax's "SAME" differs from that when strided. A pair gives
    the numbers of zeros before and after each axis.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        size: int,
        *,
        stride: int = 1,
        padding: int | tuple[int, int] | None = None,
        dilation: int = 1,
        groups: int = 1,
        bias: bool = True,
        init: Scheme = pytorch_default,
        rngs: nnx.Rngs,
    ) -> None:
        padding = size // 2 if padding is None else padding
        sides = padding if isinstance(padding, tuple) else (padding, padding)
        self.geometry = Geometry((sides, sides), stride, dilation, groups)
        self.kernel, offsets = init(rngs, (size, size, inputs // groups, outputs))
        self.bias = offsets if bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        apply = convolve if self.fast_path else native
        return _add_bias(apply(x, self.kernel[...].astype(x.dtype), self.geometry), self.bias)

    def with_norm(self, x: jax.Array, norm: BatchNorm) -> jax.Array:
        """Returns `norm(self(x))`. For an attack's loop, the running statistics are folded into kernel and bias."""
        if not self.fast_path:
            return norm(self(x))

        def apply(kernel: jax.Array) -> jax.Array:
            return convolve(x, kernel.astype(x.dtype), self.geometry, by_cudnn=True)

        if not (norm.use_running_average and hoisting.is_on()):
            return norm(_add_bias(apply(self.kernel[...]), self.bias))
        gain = norm.running_gain()
        bias = norm.bias[...] + gain * _add_bias(-norm.mean[...], self.bias)
        return apply(self.kernel[...] * gain) + bias.astype(x.dtype)


def _add_bias(x: jax.Array, bias: nnx.Param | None) -> jax.Array:
    return x if bias is None else x + bias[...].astype(x.dtype)
