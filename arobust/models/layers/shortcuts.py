"""The switch between a network's fast form and its textbook form."""

from typing import TypeVar

from flax import nnx

Model = TypeVar("Model", bound=nnx.Module)


class HasShortcuts(nnx.Module):
    """A layer that, while `shortcuts` is true, takes a faster route to the same result."""

    shortcuts: bool = True

    def set_view(self, shortcuts: bool | None = None) -> None:
        if shortcuts is not None:
            self.shortcuts = shortcuts


def plain_form(model: Model) -> Model:
    """A view of `model` that shares its weights and takes no shortcut: the reference for tests and counts."""
    return nnx.view(model, shortcuts=False, raise_if_not_found=False)
