"""Rewrites convolutions to avoid the slow paths of XLA on CPU. GPUs and TPUs never run this code.

| Slow path | Rewritten as |
| --- | --- |
| an input gradient inside a loop, or with a stride | a forward convolution of stride 1 |
| 3x3 over many channels | Winograd's matrix products |
| a kernel larger than the map | a matrix product over patches |
| a few groups | one convolution for each |
| the kernel gradient of many groups | a batched matrix product over patches |
| depthwise | shifted multiply-adds |
| a chain of concatenations | a `fence` after each |

All of it computes in float32, since XLA has no fast bfloat16 form of these on CPU.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from arobust.kernels import gpu, winograd
from arobust.kernels.geometry import Geometry, native

_FEW_GROUPS = 4
_WIDE = 64  # channels


def _in_float32(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Makes `function` compute in float32, and return the dtype of its first array."""

    @functools.wraps(function)
    def wrapped(*arrays: jax.Array, geometry: Geometry) -> jax.Array:
        return function(*(array.astype(jnp.float32) for array in arrays), geometry).astype(arrays[0].dtype)

    return wrapped


@_in_float32
def forward(x: jax.Array, kernel: jax.Array, geometry: Geometry) -> jax.Array:
    """Convolves `x` with `kernel` by whichever method is fastest for their shapes."""
    if _is_depthwise(kernel, geometry):
        return _depthwise(x, kernel, geometry)
    if winograd.pays(kernel, geometry):
        return winograd.convolve(x, kernel)
    if _is_small(x, kernel, geometry):
        return _over_patches(x, kernel, geometry)
    return _group_by_group(x, kernel, geometry) if geometry.groups <= _FEW_GROUPS else native(x, kernel, geometry)


@_in_float32
def input_gradient(dy: jax.Array, x: jax.Array, kernel: jax.Array, geometry: Geometry) -> jax.Array:
    """Returns the gradient with respect to `x`, given the gradient `dy` with respect to the convolution's output.

    With stride s, the input pixels form s * s interleaved grids, and each grid meets its own subset of the taps.
    So a forward convolution of stride 1 gives each grid's gradient, and the results are interleaved again.
    """
    stride = geometry.stride
    cells = [-(-side // stride) for side in x.shape[1:3]]
    grids = _split_by_grid(kernel, geometry, cells, dy.shape[1:3])
    # One convolution for all grids is faster, unless it would scatter a group's channels or spend much on padding.
    if geometry.groups == 1 and not (grids.overlaps and x.shape[-1] >= _WIDE):
        gradients = _convolve_dy(dy, grids.kernel, grids.dy_padding, geometry.groups)
    else:
        gradients = _grid_by_grid(dy, grids, geometry)
    gradients = gradients.reshape(len(x), *cells, stride, stride, -1).transpose(0, 1, 3, 2, 4, 5)
    return gradients.reshape(len(x), cells[0] * stride, cells[1] * stride, -1)[:, : x.shape[1], : x.shape[2]]


class _Grids(NamedTuple):
    """Holds a kernel that is flipped and sorted by the grid of input pixels that each tap meets."""

    kernel: jax.Array  # (row, column, output, grid row, grid column, group, input)
    kernel_padding: list[tuple[int, int]]  # the zero taps that were added to give all grids equally many
    dy_padding: list[tuple[int, int]]  # what makes a convolution of `dy` as large as a grid
    overlaps: bool  # whether the convolution is strided, and yet its windows overlap


def _split_by_grid(kernel: jax.Array, geometry: Geometry, cells: Sequence[int], dy_size: Sequence[int]) -> _Grids:
    """Prepares `kernel` for `input_gradient`. `cells` is the height and width of one grid."""
    stride, gaps = geometry.stride, (0, 0, geometry.dilation - 1)
    kernel = lax.pad(kernel, jnp.float32(0), [gaps, gaps, (0, 0, 0), (0, 0, 0)])
    overlaps = min(kernel.shape[:2]) > stride > 1
    kernel_padding, dy_padding = [], []
    for axis, (before, _) in enumerate(geometry.padding):
        lead = -before % stride
        taps = -(-(lead + kernel.shape[axis]) // stride)
        kernel_padding.append((lead, taps * stride - lead - kernel.shape[axis]))
        offset = (before + lead) // stride
        dy_padding.append((taps - 1 - offset, cells[axis] + offset - dy_size[axis]))
    kernel = jnp.pad(kernel, [*kernel_padding, (0, 0), (0, 0)])
    rows, columns, inputs = kernel.shape[0] // stride, kernel.shape[1] // stride, kernel.shape[2]
    kernel = kernel.reshape(rows, stride, columns, stride, inputs, geometry.groups, -1)[::-1, :, ::-1]
    return _Grids(kernel.transpose(0, 2, 6, 1, 3, 5, 4), kernel_padding, dy_padding, overlaps)


def _grid_by_grid(dy: jax.Array, grids: _Grids, geometry: Geometry) -> jax.Array:
    """Computes each grid's gradient by a convolution of its own, which leaves out the taps that are only padding."""
    stride, gradients = geometry.stride, []
    for grid in itertools.product(range(stride), repeat=2):
        kernel, padding = grids.kernel[:, :, :, grid[0], grid[1]], []
        for axis, (before, after) in enumerate(grids.kernel_padding):
            first, last = (int(grid[axis] >= stride - after), int(grid[axis] < before)) if grids.overlaps else (0, 0)
            kernel = lax.slice_in_dim(kernel, first, kernel.shape[axis] - last, axis=axis)
            padding.append((grids.dy_padding[axis][0] - first, grids.dy_padding[axis][1] - last))
        gradients.append(_convolve_dy(dy, kernel, padding, geometry.groups))
    return jnp.stack(gradients, axis=3)


def _convolve_dy(dy: jax.Array, kernel: jax.Array, padding: Sequence[tuple[int, int]], groups: int) -> jax.Array:
    """Convolves `dy` at stride 1. All axes of `kernel` after the third become output channels."""
    # Without the barrier XLA folds the flip into the convolution, which is the slow form again.
    kernel = lax.optimization_barrier(kernel.reshape(*kernel.shape[:3], -1))
    return forward(dy, kernel, geometry=Geometry((padding[0], padding[1]), groups=groups))


@_in_float32
def kernel_gradient(dy: jax.Array, x: jax.Array, kernel: jax.Array, geometry: Geometry) -> jax.Array:
    """Returns the gradient with respect to `kernel`, given the gradient `dy` with respect to the output."""
    if _is_depthwise(kernel, geometry):
        dy, x = lax.optimization_barrier((dy, x))
        sums = [(view * dy).sum(axis=(0, 1, 2)) for view in _shifted_views(x, kernel, geometry)]
        return jnp.stack(sums).reshape(kernel.shape)
    if winograd.pays(kernel, geometry):
        return jax.linear_transpose(functools.partial(winograd.convolve, x), kernel)(dy)[0]
    convolve = _group_by_group if geometry.groups <= _FEW_GROUPS else _over_patches
    return jax.linear_transpose(lambda kernel: convolve(x, kernel, geometry), kernel)(dy)[0]


def _group_by_group(x: jax.Array, kernel: jax.Array, geometry: Geometry) -> jax.Array:
    """Computes a grouped convolution as one ordinary convolution for each group."""
    parts = zip(jnp.split(x, geometry.groups, axis=-1), jnp.split(kernel, geometry.groups, axis=-1), strict=True)
    return jnp.concatenate([native(*part, geometry._replace(groups=1)) for part in parts], axis=-1)


def _over_patches(x: jax.Array, kernel: jax.Array, geometry: Geometry) -> jax.Array:
    """Computes a convolution as a matrix product of the input's patches and the kernel (im2col)."""
    views, groups = _shifted_views(x, kernel, geometry), geometry.groups
    if groups == 1:
        return jnp.concatenate(views, axis=-1) @ kernel.reshape(-1, kernel.shape[-1])
    patches = jnp.concatenate([view.reshape(-1, groups, kernel.shape[2]).swapaxes(0, 1) for view in views], axis=-1)
    products = patches @ kernel.reshape(patches.shape[-1], groups, -1).swapaxes(0, 1)
    return products.swapaxes(0, 1).reshape(*views[0].shape[:3], -1)


def _is_depthwise(kernel: jax.Array, geometry: Geometry) -> bool:
    return geometry.groups > 1 and kernel.shape[2:] == (1, geometry.groups)


def _is_small(x: jax.Array, kernel: jax.Array, geometry: Geometry) -> bool:
    """Returns whether the kernel spans the whole height or width of the feature map."""
    return any(x.shape[1 + axis] <= (kernel.shape[axis] - 1) * geometry.dilation + 1 for axis in (0, 1))


def _depthwise(x: jax.Array, kernel: jax.Array, geometry: Geometry) -> jax.Array:
    """Computes a depthwise convolution as a sum of shifted copies of `x`, each times one tap."""
    unpadded = geometry._replace(padding=((0, 0), (0, 0)))

    def multiply_add(x: jax.Array, kernel: jax.Array) -> jax.Array:
        views = _shifted_views(x, kernel, unpadded)
        return functools.reduce(operator.add, map(operator.mul, views, kernel.reshape(len(views), -1)))

    return _unfused(multiply_add, _pad(x, geometry), kernel)


@jax.custom_vjp
def fence(x: jax.Array, weight: jax.Array) -> jax.Array:
    """Returns `x`, and stops XLA on a CPU or GPU from fusing operations across this point, forwards or backwards.

    `weight` is any parameter of the network. It only supplies a condition that the compiler cannot evaluate.
    """
    return lax.platform_dependent(gpu.fence(x), weight, cpu=functools.partial(_unfused, _first), default=_first)


fence.defvjp(lambda x, weight: (fence(x, weight), weight), lambda weight, dy: (fence(dy, weight), None))


def _first(x: jax.Array, _: jax.Array) -> jax.Array:
    return x


def _unfused(function: Callable[..., jax.Array], x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Runs `function` as a separate computation, which XLA would otherwise repeat inside each of its consumers.

    jax 0.10 drops optimization barriers before it fuses, but it cannot fuse across a branch. So `function` runs in a
    branch, which is taken unless the first weight of `kernel` is NaN.
    """
    result = jax.eval_shape(function, x, kernel)
    return lax.cond(
        jnp.isnan(kernel.ravel()[0]),
        lambda *_: jnp.full(result.shape, jnp.nan, result.dtype),
        function,
        x,
        kernel,
    )


def _pad(x: jax.Array, geometry: Geometry) -> jax.Array:
    return lax.pad(x, jnp.float32(0), [(0, 0, 0), *((*amounts, 0) for amounts in geometry.padding), (0, 0, 0)])


def _shifted_views(x: jax.Array, kernel: jax.Array, geometry: Geometry) -> list[jax.Array]:
    """Returns, for each tap in row-major order, the pixels that it meets, as an array of the output's size."""
    stride, dilation = geometry.stride, geometry.dilation
    height, width = (
        (geometry.output_size(x.shape[1 + axis], kernel.shape[axis], axis) - 1) * stride + 1 for axis in (0, 1)
    )
    x = _pad(x, geometry)
    return [
        lax.slice(x, (0, top, left, 0), (len(x), top + height, left + width, x.shape[3]), (1, stride, stride, 1))
        for top in range(0, kernel.shape[0] * dilation, dilation)
        for left in range(0, kernel.shape[1] * dilation, dilation)
    ]
