"""Checks images, labels and logits beforehand. Compiled code cannot raise, so a mistake would pass for robustness."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from arobust.adapters import mistakes
from arobust.errors import UserError

_ROUNDING_NOISE = 1e-5  # Resizing, or undoing a normalisation, leaves about 1e-7.


def flat_labels(labels: Any) -> Any:
    """Returns labels of shape (n, 1), as many data sets store them, in the shape (n,). Others stay as they are."""
    return labels[:, 0] if labels.shape[1:] == (1,) else labels


def check_layout(images: Any, labels: Any) -> None:
    """Raises unless these are NHWC float images with one integer label each. It also works on traced arrays."""
    shape = tuple(images.shape)
    if len(shape) != 4 or 0 in shape:
        raise UserError(f"Images must be a non-empty (batch, height, width, channels) array, not {shape}.")
    if shape[1] in (1, 3) and shape[3] > 4:
        raise UserError(
            f"Images of shape {shape} look channels-first, and must be (batch, height, width, channels).\n"
            "Pass images.transpose(0, 2, 3, 1)."
        )
    if not jnp.issubdtype(images.dtype, jnp.floating):
        raise UserError(f"Images must be floats in [0, 1], not {images.dtype}. Divide 8-bit pixels by 255.")
    if tuple(labels.shape) != shape[:1]:
        is_table = labels.ndim == 2 and len(labels) == shape[0] and labels.shape[1] > 1
        hint = " For one-hot labels, pass labels.argmax(-1)." if is_table else ""
        raise UserError(f"Labels must be one integer per image, of shape {shape[:1]}, not {labels.shape}.{hint}")
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise UserError(f"Labels must be integers, not {labels.dtype}.")


def check_pixels(images: np.ndarray) -> None:
    """Raises unless every pixel lies in [0, 1], or so near it that `as_pixels` may clip it."""
    low, high = images.min(), images.max()
    if not -_ROUNDING_NOISE <= low <= high <= 1 + _ROUNDING_NOISE:
        found = "include NaN" if np.isnan(low) else f"range from {low:g} to {high:g}"
        raise UserError(
            f"Pixels must lie in [0, 1], but these {found}.\n"
            "Divide 8-bit pixels by 255, and normalise inside the model, so that radii are in pixel units."
        )


def as_pixels(images: Any) -> np.ndarray:
    """Returns a float32 copy of the images, without any rounding noise outside [0, 1]."""
    return np.asarray(images, np.float32).clip(0, 1)


def check_labels(labels: np.ndarray, classes: int) -> None:
    """Raises unless every label is one of the model's classes."""
    wrong = labels[(labels < 0) | (labels >= classes)]
    if wrong.size:
        raise UserError(f"The model has {classes} classes, so labels run from 0 to {classes - 1}. Found {wrong[0]}.")


def checked_targets(targets: np.ndarray, labels: np.ndarray, classes: int) -> np.ndarray:
    """Returns a target class for each image, or raises. A single one stands for all images."""
    targets = flat_labels(targets)
    if targets.shape not in ((), labels.shape) or not np.issubdtype(targets.dtype, np.integer):
        raise UserError(
            f"targets must be one integer class for each of the {len(labels)} images. They are {targets.dtype}, of "
            f"shape {targets.shape}."
        )
    if ((targets < 0) | (targets >= classes)).any():
        raise UserError(f"The model has {classes} classes, so targets must lie from 0 to {classes - 1}.")
    if (same := np.flatnonzero(targets == labels)).size:
        raise UserError(
            f"For {len(same)} of the images, the first being number {same[0]}, the target is the label, so there is "
            "nothing to attack.\nGive them another target, or leave them out."
        )
    return np.broadcast_to(targets, labels.shape).astype(np.int32)


def count_classes(classifier: jax.tree_util.Partial, shape: tuple[int, ...]) -> int:
    """Returns how many logits the model gives for an image, or raises if its output is not logits. It only traces."""
    with mistakes.explained_first_call(shape):
        logits = jax.eval_shape(lambda model, images: model(images), classifier, jax.ShapeDtypeStruct(shape, "float32"))
    found = getattr(logits, "shape", None)
    if found is None or len(found) != 2 or found[0] != shape[0] or found[1] < 2:
        raise UserError(
            f"For {shape[0]} images the model must return logits of shape ({shape[0]}, classes), with two or more "
            f"classes. It returned {'a ' + type(logits).__name__ if found is None else f'shape {found}'}."
        )
    if not jnp.issubdtype(logits.dtype, jnp.floating):
        raise UserError(f"The model must return floating-point logits, not {logits.dtype}. Remove any final argmax.")
    return found[1]
