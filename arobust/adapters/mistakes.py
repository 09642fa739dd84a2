"""Turns what a user's model raises when it is first called, or first differentiated, into a message with the cause."""

import contextlib
import re
from collections.abc import Iterator

import jax
from flax.errors import TraceContextError

from arobust.errors import UserError
from arobust.runtime import failures

_RECIPES = "docs/your-model.md"
_LEAVES_JAX = (
    jax.errors.TracerArrayConversionError,
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerIntegerConversionError,
)
_NO_DERIVATIVE = re.compile(r"do not support JVP|Reverse-mode differentiation does not work|Differentiation rule for")
_PYTORCH_CAUSES = (
    (r"\bmeta\b", "Its weights are on the meta device, and have no values. Load them first."),
    (
        r"same device|cuda|different devices",
        "All of its tensors must be on one device, also those that are no buffers.",
    ),
    (r"Half|BFloat16|Double|dtype|scalar type", "It holds or makes tensors of mixed types. Convert them to float32."),
    (r"quantized", "Quantised layers have no gradient. Evaluate the network with fake quantisation instead."),
    (
        r"shape|size|channels|dimension|height|width|Expected input",
        "Check that it was made for this image size and number of channels. If it takes only one batch size, set "
        "batch_size.",
    ),
    ("", "That comes from the module's own code. Check that module(images) runs in plain PyTorch."),
)


@contextlib.contextmanager
def explained_first_call(shape: tuple[int, ...], *, is_pytorch: bool = False) -> Iterator[None]:
    """Re-raises an error as a UserError that gives the input's `shape`, the original text and the likely cause."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except TraceContextError as error:
        raise UserError(
            "The function calls an NNX module in training mode, whose dropout or batch norm would make the "
            "model randomised and its figures not valid.\nCall the module's eval() first, or pass it directly."
        ) from error
    except Exception as error:
        if failures.is_out_of_memory(error):
            raise UserError(
                f"The model's device has no memory left: {failures.first_line(error)}\nFree some."
            ) from error
        layout = "channels, height, width" if is_pytorch else "height, width, channels"
        raise UserError(
            f"The model failed on float pixels of shape {shape}, that is (batch, {layout}), with "
            f"{type(error).__name__}: {failures.first_line(error)}\n{_likely_cause(error, is_pytorch)}"
        ) from error


def _likely_cause(error: Exception, is_pytorch: bool) -> str:
    text = str(error)
    if re.search(r"[Tt]orch|\bTensor\b", text) and not is_pytorch:
        return "If it calls PyTorch, pass the torch.nn.Module itself, and put any other steps inside a module too."
    if isinstance(error, _LEAVES_JAX) or "__array_interface__" in text:
        return (
            f"It seems to hand the images to NumPy, Pillow or an `if`. See the straight-through recipe in {_RECIPES}."
        )
    if "unbound" in text.lower() and not is_pytorch:
        return f"A Linen module needs its variables: pass `lambda x: module.apply(variables, x)`, or see {_RECIPES}."
    if isinstance(error, TypeError) and "positional argument" in text:
        return "It must take the images alone. Under the suite 'rand', and only there, a JAX function also takes a key."
    if is_pytorch:
        return next(cause for pattern, cause in _PYTORCH_CAUSES if re.search(pattern, text))
    return (
        "Check that it takes a whole batch with the channels last, and was made for this image size. If it takes only "
        "one batch size, set batch_size. "
        "An Equinox module takes one image with the channels first, and so needs a transpose and jax.vmap."
    )


@contextlib.contextmanager
def explained_gradient() -> Iterator[None]:
    """Re-raises JAX's refusal to differentiate a model as a UserError."""
    try:
        yield
    except (ValueError, NotImplementedError) as error:
        if not _NO_DERIVATIVE.search(str(error)):
            raise
        raise no_gradient(failures.first_line(error).rstrip(".")) from error


@contextlib.contextmanager
def explained_pytorch_gradient() -> Iterator[None]:
    """Re-raises what a module raises only when its input needs a gradient, as a UserError."""
    try:
        yield
    except RuntimeError as error:
        cause = failures.first_line(error).partition(". ")[0].rstrip(".")  # The rest advises detach() or no_grad().
        if not re.search(r"grad|derivative|backward|in-?place", cause):
            raise
        if re.search("in-?place", cause):
            raise UserError(
                f"PyTorch cannot differentiate the model: {cause}.\nMake that step out of place."
            ) from error
        raise no_gradient(cause, is_pytorch=True) from error


def no_gradient(reason: str, *, is_pytorch: bool = False) -> UserError:
    """Returns the error for a model that cannot be differentiated with respect to its input."""
    causes = "a detach(), no_grad(), inference_mode(), NumPy or Pillow" if is_pytorch else "a callback or a while_loop"
    return UserError(
        f"The model has no gradient ({reason}), and attacks without one would make it look robust.\n"
        f"Look for {causes}, and let the gradient pass straight through that step: {_RECIPES} has the recipe."
    )
