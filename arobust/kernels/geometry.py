"""Describes a convolution's padding, stride, dilation and groups, and wraps XLA's own implementation."""

from typing import NamedTuple

import jax
from jax import lax

Padding = tuple[tuple[int, int], tuple[int, int]]


class Geometry(NamedTuple):
    """Holds a convolution's settings. `padding` is (before, after) for rows, then columns; negative amounts crop."""

    padding: Padding
    stride: int = 1
    dilation: int = 1
    groups: int = 1

    def output_size(self, size: int, taps: int, axis: int) -> int:
        """Returns the output's length along `axis`, for an input of length `size` and a kernel of length `taps`."""
        extent = (taps - 1) * self.dilation + 1
        return (size + sum(self.padding[axis]) - extent) // self.stride + 1


def native(x: jax.Array, kernel: jax.Array, geometry: Geometry) -> jax.Array:
    """Convolves NHWC `x` with an HWIO kernel, by XLA's own convolution."""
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
    """Returns the gradient of `native` with respect to `x`, given the gradient `dy` with respect to its output."""
    return jax.linear_transpose(lambda x: native(x, kernel, geometry), x)(dy)[0]


def native_kernel_gradient(dy: jax.Array, x: jax.Array, kernel: jax.Array, geometry: Geometry) -> jax.Array:
    """Returns the gradient of `native` with respect to `kernel`, given that with respect to its output."""
    return jax.linear_transpose(lambda kernel: native(x, kernel, geometry), kernel)(dy)[0]
