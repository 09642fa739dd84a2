"""Implements VGG-16 with batch norm: Simonyan and Zisserman, "Very Deep Convolutional Networks" (2015)."""

import re
from functools import partial

import jax
from flax import nnx

from arobust.models import layers, pytorch
from arobust.models.layers import Chain, Dense
from arobust.models.layers.init import gaussian, he_out, pytorch_default

DEPTHS = (2, 2, 3, 3, 3)
WIDTHS = (64, 128, 256, 512, 512)


class VGG(nnx.Module):
    """Classifies with 13 convolutions and three dense layers, or one in the form for 32 px (`small`)."""

    def __init__(self, *, small: bool, num_classes: int, image_size: int, rngs: nnx.Rngs) -> None:
        conv_init, dense_init = (pytorch_default, pytorch_default) if small else (he_out, gaussian(0.01))
        conv = partial(layers.ConvNorm, size=3, bias=True, activation=layers.relu, init=conv_init, rngs=rngs)
        self.stages = nnx.List(
            Chain(conv(width if index else inputs, width) for index in range(depth))
            for depth, inputs, width in zip(DEPTHS, (3, *WIDTHS), WIDTHS, strict=False)
        )
        features = 512 * (image_size // 32) ** 2
        inputs = () if small else (features, 4096)
        self.hidden = nnx.List(Dense(width, 4096, init=dense_init, rngs=rngs) for width in inputs)
        self.dropout = layers.Dropout(0.0 if small else 0.5, rngs=rngs)
        self.head = Dense(features if small else 4096, num_classes, init=dense_init, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        for stage in self.stages:
            x = layers.max_pool(stage(x), 2, 2, 0)
        x = x.transpose(0, 3, 1, 2).reshape(len(x), -1)  # PyTorch's order, so that its weights fit
        for dense in self.hidden:
            x = self.dropout(layers.relu(dense(x)))
        return self.head(x)


vgg16 = partial(VGG, small=False)
vgg16_cifar = partial(VGG, small=True)


def _place_in_features(match: re.Match[str]) -> str:
    """Returns torchvision's name for a layer. It numbers every convolution, norm, ReLU and pooling in one sequence."""
    stage, index = int(match[1]), int(match[2])
    return f"features.{3 * (sum(DEPTHS[:stage]) + index) + stage + (match[3] == 'norm')}"


_TRUNK = (r"^stages\.(\d)\.(\d)\.(conv|norm)", _place_in_features)
PYTORCH_NAMES: pytorch.Renames = (
    _TRUNK,
    (r"^hidden\.0", "classifier.0"),
    (r"^hidden\.1", "classifier.3"),
    (r"^head", "classifier.6"),
)
CIFAR_PYTORCH_NAMES: pytorch.Renames = (_TRUNK, (r"^head", "classifier"))
