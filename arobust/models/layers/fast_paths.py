"""Switches a network between its optimised computation and the textbook one, which gives the same result."""

from typing import TypeVar

from flax import nnx

Model = TypeVar("Model", bound=nnx.Module)


class HasFastPath(nnx.Module):
    """Marks a layer that computes its result in a faster way while `fast_path` is true."""

    fast_path: bool = True

    def set_view(self, fast_path: bool | None = None) -> None:
        """Lets `nnx.view` turn the fast path on or off."""
        if fast_path is not None:
            self.fast_path = fast_path


def plain_form(model: Model) -> Model:
    """Returns a view of `model` that shares its weights and takes no fast path.

    Tests use it as their reference and to count operations. It also allows forward-mode differentiation.
    """
    return nnx.view(model, fast_path=False, raise_if_not_found=False)
