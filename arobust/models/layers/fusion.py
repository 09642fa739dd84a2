"""Hands attention to `jax.nn.dot_product_attention` where it can be fused. On a GPU, that is cuDNN's kernel."""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp


@dataclasses.dataclass
class Fusion:
    """Says whether attention may use the fused kernel, and records whether it has."""

    enabled: bool
    used: bool = False


_FUSION = contextvars.ContextVar[Fusion | None]("fusion", default=None)


@contextlib.contextmanager
def fused_attention(enabled: bool) -> Iterator[Fusion]:
    """Lets `attend` use the fused kernel while a network is traced in this context.

    It is used for bfloat16 attention with neither a bias nor active dropout, whose heads are a multiple of 8 and at
    most 128 wide. A GPU needs compute capability 8.0.
    """
    fusion = Fusion(enabled)
    token = _FUSION.set(fusion)
    try:
        yield fusion
    finally:
        _FUSION.reset(token)


def attend_if_fused(queries: jax.Array, keys: jax.Array, values: jax.Array, scale: float) -> jax.Array | None:
    """Returns the attention of (batch, heads, tokens, width) arrays, or None if fusion is off or does not suit them."""
    fusion = _FUSION.get()
    if not (fusion and fusion.enabled and _suits_cudnn(queries, values)):
        return None
    fusion.used = True
    lengths = {"query_seq_lengths": queries.shape[2], "key_value_seq_lengths": keys.shape[2]}
    options: dict[str, Any] = {"scale": scale}
    if any(length % 2 for length in lengths.values()):
        # JAX's cuDNN wrapper differentiates only even lengths. The true lengths mask the token that is added.
        options |= {name: jnp.full(len(queries), length, jnp.int32) for name, length in lengths.items()}
    by_token = [
        jnp.pad(part.swapaxes(1, 2), ((0, 0), (0, part.shape[2] % 2), (0, 0), (0, 0)))
        for part in (queries, keys, values)
    ]
    by_xla, by_cudnn = (functools.partial(_attend, implementation, **options) for implementation in ("xla", "cudnn"))
    mixed = jax.lax.platform_dependent(*by_token, cuda=by_cudnn, default=by_xla) if has_cudnn() else by_xla(*by_token)
    return mixed[:, : queries.shape[2]].swapaxes(1, 2)


def _attend(implementation: Any, *parts: jax.Array, **options: Any) -> jax.Array:
    return jax.nn.dot_product_attention(*parts, implementation=implementation, **options)


def has_cudnn() -> bool:
    """Returns whether cuDNN is installed. Without it, JAX can neither trace its attention nor use an NVIDIA GPU."""
    try:
        jax.eval_shape(functools.partial(_attend, "cudnn"), *[jax.ShapeDtypeStruct((1, 2, 1, 8), jnp.bfloat16)] * 3)
    except NotImplementedError:  # It is too old for the card, which the user must be told.
        raise
    except (RuntimeError, SystemError):
        return False
    return True


def _suits_cudnn(queries: jax.Array, values: jax.Array) -> bool:
    width, is_one_token = queries.shape[-1], queries.shape[2] == values.shape[2] == 1
    has_suitable_heads = width == values.shape[-1] and width % 8 == 0 and width <= 128
    return queries.dtype == jnp.bfloat16 and has_suitable_heads and not is_one_token and not _is_unsuitable_gpu()


def _is_unsuitable_gpu() -> bool:
    """Returns whether the device is NVIDIA's and older than Ampere, or AMD's, whose capability is a name."""
    major = getattr(jax.local_devices()[0], "compute_capability", "8.0").partition(".")[0]
    return not major.isdecimal() or int(major) < 8
