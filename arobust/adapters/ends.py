"""Defines the steps that evaluation may put before and after a model, so that attacks see the images and the logits."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from PIL import Image

# A smaller probability is about to round to 0, and its logarithm's gradient to overflow.
LEAST_PROBABILITY = 1e-30


@dataclasses.dataclass(frozen=True)
class Ends:
    """The steps are written once for JAX and PyTorch. `xp` is `jax.numpy` or `torch`."""

    size: int | None = None  # the side to which square images are enlarged for the model
    interpolation: str = "bilinear"
    last_layer: Literal["softmax", "sigmoid"] | None = None  # what turns its logits into probabilities, and is undone
    batch: int | None = None  # the only batch size that it takes

    def with_batch(self, size: int | None) -> "Ends":
        return dataclasses.replace(self, batch=size or self.batch)

    def around(self, model: Callable[[Any], Any], images: Any, xp: Any) -> Any:
        """Returns the logits for these NHWC images."""
        if self.batch is None:
            return self._after(model(self._before(images, xp)), xp)
        places = np.resize(np.arange(len(images)), (-(-len(images) // self.batch), self.batch))
        outputs = xp.concatenate([model(self._before(images[rows], xp)) for rows in places])
        return self._after(outputs[: len(images)], xp)

    def _before(self, images: Any, xp: Any) -> Any:
        """Returns what the model is given for these NHWC images."""
        if self.size is None:
            return images
        weights = _resizing_weights(images.shape[1], self.size, self.interpolation)
        weights = images.new_tensor(weights) if hasattr(images, "new_tensor") else weights
        large = xp.einsum("nhXc,hY->nYXc", xp.einsum("nhwc,wX->nhXc", images, weights), weights)
        # Bicubic weights overshoot. JAX's `clip` would halve the gradient of pixels that are exactly 0 or 1.
        return xp.where(large < 0, 0, xp.where(large > 1, 1, large)) if self.interpolation == "bicubic" else large

    def _after(self, output: Any, xp: Any) -> Any:
        """Returns the logits for the model's output."""
        if self.last_layer is None:
            return output
        logits = xp.log(output.clip(LEAST_PROBABILITY, None))
        return logits if self.last_layer == "softmax" else logits - xp.log((1 - output).clip(LEAST_PROBABILITY, None))


@functools.cache
def _resizing_weights(side: int, size: int, interpolation: str) -> np.ndarray:
    """Returns, by (old pixel, new pixel), the weights with which Pillow resizes a row, as it does all other images."""
    return np.array(
        Image.fromarray(np.eye(side, dtype=np.float32)).resize((size, side), Image.Resampling[interpolation.upper()])
    )
