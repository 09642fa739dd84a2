"""Chooses how to compute a convolution, by its shape and by the platform that it is compiled for.

A tap is one spatial position of a kernel: a 3x3 kernel has nine.
"""

from collections.abc import Callable
from functools import partial

import jax
from jax import lax

from arobust.kernels import cpu
from arobust.kernels.geometry import Geometry, native, native_input_gradient, native_kernel_gradient
from arobust.kernels.products import matmul


def convolve(x: jax.Array, kernel: jax.Array, geometry: Geometry, *, to_fuse: bool = False) -> jax.Array:
    """Computes what `geometry.native` does, in less time. Only reverse-mode differentiation is supported.

    `to_fuse` says that a bias follows, and perhaps a shortcut and a ReLU, all of which cuDNN can do in the same kernel.
    """
    return _by_shape(x, *_drop_idle_taps(x, kernel, geometry), to_fuse)  # Outside `jit`, the slices can be hoisted.


@partial(jax.jit, static_argnames=("geometry", "to_fuse"))
def _by_shape(x: jax.Array, kernel: jax.Array, geometry: Geometry, to_fuse: bool) -> jax.Array:
    if kernel.shape[:2] == (1, 1) and geometry.groups == 1 and all(pad[0] == 0 for pad in geometry.padding):
        rows, columns = (geometry.output_size(x.shape[1 + axis], 1, axis) for axis in (0, 1))
        pixels = x[:, :: geometry.stride, :: geometry.stride]
        if pixels.shape[1:3] == (rows, columns):
            if not to_fuse:
                return _pointwise(x, kernel, geometry)
            forms = {"cuda": _pointwise_by_cudnn, "default": _pointwise}
            return lax.platform_dependent(
                x, kernel, **{name: partial(form, geometry=geometry) for name, form in forms.items()}
            )
    return _convolve(x, kernel, geometry)


def _pointwise(x: jax.Array, kernel: jax.Array, geometry: Geometry) -> jax.Array:
    """Computes an unpadded 1x1 convolution as a matrix product."""
    return matmul(x[:, :: geometry.stride, :: geometry.stride], kernel[0, 0])


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _pointwise_by_cudnn(x: jax.Array, kernel: jax.Array, geometry: Geometry) -> jax.Array:
    """Computes the same as a convolution. The gradient stays a product, for which no kernel has to be transposed."""
    return native(x, kernel, geometry)


_pointwise_by_cudnn.defvjp(
    lambda x, kernel, geometry: (native(x, kernel, geometry), (x, kernel)),
    lambda geometry, inputs, dy: jax.vjp(partial(_pointwise, geometry=geometry), *inputs)[1](dy),
)


def _drop_idle_taps(x: jax.Array, kernel: jax.Array, geometry: Geometry) -> tuple[jax.Array, Geometry]:
    """Slices off the taps that only ever meet padding, as eight of a 3x3 kernel's nine do on a 1x1 feature map."""
    padding = list(geometry.padding)
    for axis, (before, after) in enumerate(geometry.padding):
        size, taps = x.shape[1 + axis], kernel.shape[axis]
        corners = [i * geometry.stride - before for i in range(geometry.output_size(size, taps, axis))]
        used = [t for t in range(taps) if any(0 <= c + t * geometry.dilation < size for c in corners)] or [0]
        kernel = lax.slice_in_dim(kernel, used[0], used[-1] + 1, axis=axis)
        padding[axis] = (
            before - used[0] * geometry.dilation,
            after - (taps - 1 - used[-1]) * geometry.dilation,
        )
    return kernel, geometry._replace(padding=(padding[0], padding[1]))


def _by_platform(on_cpu: Callable[..., jax.Array], elsewhere: Callable[..., jax.Array]) -> Callable:
    """Returns a function that is compiled as `on_cpu` for a CPU, and as `elsewhere` for any other device."""

    # The inner jit makes layers of one shape share one trace.
    @partial(jax.jit, static_argnames="geometry")
    def chosen(*arrays: jax.Array, geometry: Geometry) -> jax.Array:
        return lax.platform_dependent(
            *arrays, cpu=partial(on_cpu, geometry=geometry), default=partial(elsewhere, geometry=geometry)
        )

    return chosen


_forward = _by_platform(cpu.forward, native)
_input_gradient = _by_platform(cpu.input_gradient, native_input_gradient)
_kernel_gradient = _by_platform(cpu.kernel_gradient, native_kernel_gradient)


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _convolve(x: jax.Array, kernel: jax.Array, geometry: Geometry) -> jax.Array:
    return _forward(x, kernel, geometry=geometry)


def _forward_rule(x: jax.Array, kernel: jax.Array, geometry: Geometry) -> tuple[jax.Array, tuple]:
    return _convolve(x, kernel, geometry), (x, kernel)


def _backward_rule(geometry: Geometry, inputs: tuple, dy: jax.Array) -> tuple[jax.Array, jax.Array]:
    # Two separate calls, so that an attack's unused kernel gradient is dropped as dead code.
    return _input_gradient(dy, *inputs, geometry=geometry), _kernel_gradient(dy, *inputs, geometry=geometry)


_convolve.defvjp(_forward_rule, _backward_rule)
