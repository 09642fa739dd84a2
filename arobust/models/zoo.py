"""The table of networks, and the wrapper that makes each one a classifier of raw pixels."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from arobust.errors import UserError, unknown
from arobust.models import pvtv2, resnet, small, vit


class Entry(NamedTuple):
    """`build(num_classes=, image_size=, rngs=)` gives a network whose last layer is named `head`."""

    build: Callable[..., nnx.Module]
    family: str
    image_size: int


MODELS = {
    "small_cnn": Entry(small.SmallCnn, "cnn", 32),
    "small_vit": Entry(vit.small_vit, "vit", 32),
    "resnet50_cifar": Entry(resnet.resnet50_cifar, "resnet", 32),
    "pvtv2_b1_cifar": Entry(pvtv2.pvtv2_b1_cifar, "pvtv2", 32),
}

# The (mean, deviation) of each channel, as the paper's code has them.
CIFAR10_STATISTICS = ((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010))
IMAGENET_STATISTICS = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
DTYPES = ("float32", "bfloat16")


class Normalized(nnx.Module):
    """Normalises inside the classifier, so that a radius is always in pixel units."""

    def __init__(self, network: nnx.Module, mean: Sequence[float], std: Sequence[float], dtype: DTypeLike) -> None:
        self.mean = nnx.Variable(jax.device_put(np.full(3, mean, np.float32)))
        self.std = nnx.Variable(jax.device_put(np.full(3, std, np.float32)))
        self.network = network
        self.dtype = jnp.dtype(dtype)

    def __call__(self, images: Float[Array, "batch height width 3"]) -> Float[Array, "batch classes"]:
        if images.ndim != 4 or images.shape[-1] != 3:
            raise UserError(f"The network takes images of shape (batch, height, width, 3), not {images.shape}.")
        inputs = (jnp.asarray(images) - self.mean[...]) / self.std[...]
        return self.network(inputs.astype(self.dtype)).astype(jnp.float32)


def list_models() -> tuple[str, ...]:
    """The names that `create_model` and a config's `model.name` accept."""
    return tuple(MODELS)


def find(name: str) -> Entry:
    if name not in MODELS:
        raise unknown("model", name, MODELS, listing="`arobust list models` shows them all.")
    return MODELS[name]


def create_model(
    name: str,
    *,
    num_classes: int,
    image_size: int,
    seed: int = 0,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    dtype: DTypeLike = "float32",
) -> nnx.Module:
    """A freshly initialised network, in evaluation mode: `model(images)` maps NHWC pixels in [0, 1] to logits.

    `mean` and `std` default to CIFAR-10's for networks made for 32 px, and to ImageNet's for the others.
    `dtype` is the precision of the computation, float32 or bfloat16. Weights and logits are always float32.

    >>> model = create_model("small_cnn", num_classes=10, image_size=32)
    >>> model(jnp.zeros((2, 32, 32, 3))).shape
    (2, 10)
    """
    entry = find(name)
    if not any(dtype in (known, jnp.dtype(known).type, getattr(jnp, known)) for known in DTYPES):
        raise unknown("dtype", dtype, DTYPES)
    if num_classes < 1 or image_size < 1:
        raise UserError(f"num_classes and image_size must be positive, not {num_classes} and {image_size}.")
    usual_mean, usual_std = CIFAR10_STATISTICS if entry.image_size == 32 else IMAGENET_STATISTICS
    network = entry.build(num_classes=num_classes, image_size=image_size, rngs=nnx.Rngs(seed))
    model = Normalized(network, usual_mean if mean is None else mean, usual_std if std is None else std, dtype)
    model.eval()
    return model
