"""The switch between a network's fast form and its textbook form."""

from typing import TypeVar

from flax import nnx

Model = TypeVar("Model", bound=nnx.Module)


class HasFastPath(nnx.Module):
    """A layer that, while `fast_path` is true, takes a faster route to the same result."""

    fast_path: bool = True

    def set_view(self, fast_path: bool | None = None) -> None:
        if fast_path is not None:
            self.fast_path = fast_path


def plain_form(model: Model) -> Model:
    """A view of `model` that shares its weights and takes no fast path: the reference for tests and counts."""
    return nnx.view(model, fast_path=False, raise_if_not_found=False)
