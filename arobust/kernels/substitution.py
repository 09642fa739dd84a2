"""Gives any JAX function the zoo's convolutions on CPU, by tracing it and running the trace with those in place."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from arobust.kernels.convolution import convolve
from arobust.kernels.geometry import Geometry

_MOST_TAPS = 7  # along each axis. The rewritten forms of a larger kernel take seconds to compile.


def with_fast_convolutions(function: Callable[[jax.Array], jax.Array], images: jax.Array) -> jax.Array:
    """Returns `function(images)`, up to rounding. Only reverse-mode differentiation is supported.

    Convolutions in a loop, a branch or a function with its own derivative stay as they are.
    """
    # A new function, since JAX would reuse the trace of one that it knows, even if that has changed.
    return _run(jax.make_jaxpr(lambda images: function(images))(images), images)[0]


class _PythonCall(core.Primitive):
    """Stands in an equation for a Python function, which is called when the equation is evaluated."""

    def __init__(self, function: Callable[..., list[jax.Array]]) -> None:
        super().__init__(function.__name__)
        self._function, self.multiple_results = function, True

    def bind(self, *arrays: Any, **parameters: Any) -> list[jax.Array]:
        return self._function(*arrays, **parameters)


def _run(program: Any, *arrays: Any) -> list[jax.Array]:
    equations = [each.replace(primitive=_substitute(each) or each.primitive) for each in program.jaxpr.eqns]
    return jax.core.eval_jaxpr(program.jaxpr.replace(eqns=equations), program.consts, *arrays)


def _substitute(equation: Any) -> _PythonCall | None:
    if equation.primitive.name == "jit":
        return _PythonCall(_inline) if any(map(_substitute, equation.params["jaxpr"].jaxpr.eqns)) else None
    if equation.primitive is not lax.conv_general_dilated_p:
        return None
    options, arrays = equation.params, [each.aval for each in (*equation.invars, *equation.outvars)]
    is_usual = (
        all(array.ndim == 4 and array.dtype == jnp.float32 and array.size for array in arrays)
        and (tuple(options["lhs_dilation"]), options["batch_group_count"]) == ((1, 1), 1)
        and all(arrays[1].shape[axis] <= _MOST_TAPS for axis in options["dimension_numbers"].rhs_spec[2:])
        and all(len(set(options[name])) == 1 for name in ("window_strides", "rhs_dilation"))
    )
    return _PythonCall(_by_platform) if is_usual else None


def _inline(*arrays: Any, jaxpr: Any, **_: Any) -> list[jax.Array]:
    return _run(jaxpr, *arrays)


def _by_platform(x: Any, kernel: Any, **options: Any) -> list[jax.Array]:
    as_written = partial(lax.conv_general_dilated_p.bind, **options)
    return [lax.platform_dependent(x, kernel, cpu=partial(_convolve, **options), default=as_written)]


def _convolve(x: Any, kernel: Any, *, dimension_numbers: Any, **options: Any) -> jax.Array:
    """Does what XLA's convolution does with these options, in any order of the axes."""
    (batch, channels, *image_axes), (outputs, inputs, *taps), result_axes = dimension_numbers
    rows, columns = (tuple(map(int, pair)) for pair in options["padding"])
    stride, dilation = options["window_strides"][0], options["rhs_dilation"][0]
    geometry = Geometry((rows, columns), stride, dilation, options["feature_group_count"])  # type: ignore[arg-type]
    x, kernel = jnp.transpose(x, (batch, *image_axes, channels)), jnp.transpose(kernel, (*taps, inputs, outputs))
    return jnp.moveaxis(convolve(x, kernel, geometry), (0, 3, 1, 2), result_axes)
