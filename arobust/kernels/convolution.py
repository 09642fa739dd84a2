"""Chooses how to compute a convolution, by its shape and by the platform that it is compiled for.

A tap is one spatial position of a kernel: a 3x3 kernel has nine.
"""

from collections.abc import Callable
from functools import partial

import jax
from jax import lax

from arobust.kernels import cpu, gpu
from arobust.kernels.geometry import Geometry, native, native_input_gradient, native_kernel_gradient
from arobust.kernels.products import matmul


def convolve(x: jax.Array, kernel: jax.Array, geometry: Geometry, *, by_cudnn: bool = False) -> jax.Array:
    """Computes what `geometry.native` does, in less time. Only reverse-mode differentiation is supported.

    A 1x1 convolution is a matrix product, unless `by_cudnn` leaves it to cuDNN on a GPU. That adds a bias, a shortcut
    and a ReLU in the same kernel and needs no compiling, but wants the weights transposed.
    """
    # The work on the kernel stays outside `jit`, where it can be hoisted.
    kernel, geometry = _drop_idle_taps(x, kernel, geometry)
    by_cudnn = by_cudnn and _is_pointwise(x, kernel, geometry)
    return _by_shape(x, kernel, kernel.swapaxes(2, 3) if by_cudnn else None, geometry)


@partial(jax.jit, static_argnames="geometry")
def _by_shape(x: jax.Array, kernel: jax.Array, transposed: jax.Array | None, geometry: Geometry) -> jax.Array:
    if transposed is not None:
        return _pointwise_by_cudnn(x, kernel, transposed, geometry)
    return (_pointwise if _is_pointwise(x, kernel, geometry) else _convolve)(x, kernel, geometry)


def _is_pointwise(x: jax.Array, kernel: jax.Array, geometry: Geometry) -> bool:
    """Returns whether the convolution multiplies every `stride`-th pixel by one matrix, and meets no padding."""
    return (kernel.shape[:2], geometry.groups) == ((1, 1), 1) and all(
        geometry.padding[axis][0] == 0 and geometry.output_size(side, 1, axis) == -(-side // geometry.stride)
        for axis, side in enumerate(x.shape[1:3])
    )


def _pointwise(x: jax.Array, kernel: jax.Array, geometry: Geometry) -> jax.Array:
    if geometry.stride > 1:  # With jax 0.10, a GPU's product may fail to compile if it absorbs this slice.
        x = x[:, :: geometry.stride, :: geometry.stride]
        x = gpu.fence(x.reshape(-1, x.shape[-1])).reshape(x.shape)
    return matmul(x, kernel[0, 0])


@partial(jax.custom_vjp, nondiff_argnums=(3,))
def _pointwise_by_cudnn(x: jax.Array, kernel: jax.Array, transposed: jax.Array, geometry: Geometry) -> jax.Array:
    """Takes the kernel a second time, `transposed` for the input gradient, which XLA would do in every iteration."""
    return lax.platform_dependent(
        cuda=lambda: native(x, kernel, geometry), default=lambda: _pointwise(x, kernel, geometry)
    )


def _pointwise_backward_rule(geometry: Geometry, inputs: tuple, dy: jax.Array) -> tuple[jax.Array, jax.Array, None]:
    x, kernel, transposed = inputs

    def on_gpu() -> tuple[jax.Array, jax.Array]:
        is_strided = geometry.stride > 1
        dx = native_input_gradient(dy, x, kernel, geometry) if is_strided else native(dy, transposed, geometry)
        return dx, native_kernel_gradient(dy, x, kernel, geometry)

    def elsewhere() -> tuple[jax.Array, jax.Array]:
        return jax.vjp(partial(_pointwise, geometry=geometry), x, kernel)[1](dy)

    dx, dkernel = lax.platform_dependent(cuda=on_gpu, default=elsewhere)
    return dx, dkernel, None


_pointwise_by_cudnn.defvjp(lambda *inputs: (_pointwise_by_cudnn(*inputs), inputs[:3]), _pointwise_backward_rule)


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
