"""The network of the stored runs, which name it in their config. It must not change."""

from flax import nnx

from arobust.models import layers


class StoredNet(nnx.Module):
    def __init__(self, rngs):
        self.conv = layers.ConvNorm(3, 4, 3, stride=2, activation=nnx.tanh, rngs=rngs)
        self.head = layers.Dense(64, 10, rngs=rngs)

    def __call__(self, images):
        return self.head(self.conv(images).reshape(len(images), -1))
