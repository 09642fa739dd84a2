import importlib

import jax.numpy as jnp
import numpy as np
import pytest
from jaxtyping import Array, Float, TypeCheckError, jaxtyped

import arobust
from arobust.models import layers
from tests import shape_checks


def test_a_wrong_number_of_axes_raises():
    assert layers.merge_heads(jnp.zeros((2, 3, 5, 4))).shape == (2, 5, 12)
    with pytest.raises(TypeCheckError, match="merge_heads"):
        layers.merge_heads(jnp.zeros((2, 3, 5, 4, 1)))


def test_axes_of_one_name_must_agree_where_jax_would_broadcast_them():
    queries, keys = jnp.zeros((2, 3, 5, 4)), jnp.zeros((1, 3, 5, 4))
    with pytest.raises(TypeCheckError, match="keys"):
        layers.attend(queries, keys, keys)


@pytest.mark.parametrize("shape", [(8, 8, 3), (2, 3, 8, 8)])
def test_a_users_wrong_shape_still_gets_our_own_message(shape):
    with pytest.raises(arobust.UserError, match=r"\(batch, height, width, 3\)"):
        arobust.create_model("two_block", num_classes=10, image_size=8)(np.zeros(shape, np.float32))


@pytest.mark.parametrize("name", shape_checks.MODULES)
def test_no_module_escapes_the_checks(name):
    """The hook adds `import jaxtyping` to a module. It misses one that was imported before it, or has a stale .pyc."""
    assert "jaxtyping" in vars(importlib.import_module(name))


def test_shapes_inside_tuples_and_unions_are_checked_and_other_types_are_not():
    @jaxtyped(typechecker=shape_checks.only_shapes)
    def pair(x: Float[Array, " n"] | None, count: int) -> tuple[Float[Array, " n"], int]:
        return np.zeros(3), count

    pair(None, "not an int")
    pair(np.zeros(3), 1)
    for wrong in (np.zeros((3, 1)), np.zeros(4), np.zeros(3, int)):
        with pytest.raises(TypeCheckError):
            pair(wrong, 1)
