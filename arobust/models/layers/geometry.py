"""The shape of a convolution, and XLA's own implementation of it."""

from typing import NamedTuple

import jax
from jax import lax

Padding = tuple[tuple[int, int], tuple[int, int]]


class Geometry(NamedTuple):
    """`padding` is (before, after) for rows, then for columns. Negative amounts crop."""

    padding: Padding
    stride: int = 1
    dilation: int = 1
    groups: int = 1

    def output_size(self, size: int, taps: int, axis: int) -> int:
        extent = (taps - 1) * self.dilation + 1
        return (size + sum(self.padding[axis]) - extent) // self.stride + 1


def native(x: jax.Array, kernel: jax.Array, geometry: Geometry) -> jax.Array:
    """Convolves NHWC `x` with an HWIO kernel."""
    return lax.conv_general_dilated(
        x,
        kernel,
        window_strides=(geometry.stride,) * 2,
        padding=geometry.padding,
        rhs_dilation=(geometry.dilation,) * 2,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=geometry.groups,
    )


def native_input_gradient(dy: jax.Array, x: jax.Array, kernel: jax.Array, geometry: Geometry) -> jax.Array:
    return jax.linear_transpose(lambda x: native(x, kernel, geometry), x)(dy)[0]


def native_kernel_gradient(dy: jax.Array, x: jax.Array, kernel: jax.Array, geometry: Geometry) -> jax.Array:
    return jax.linear_transpose(lambda kernel: native(x, kernel, geometry), kernel)(dy)[0]
