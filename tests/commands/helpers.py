"""A linear classifier of the digits that needs no training, as a user's own factory, and ways to run it."""

import functools
import json

import jax.numpy as jnp
import numpy as np
from flax import nnx

from arobust import data
from arobust.cli import main

# What the factory below reads. Tests patch it, as a user would edit their file.
BEHAVIOUR = {"forward": "plain", "sign": 1.0}


@functools.cache
def digits(split):
    found = data.load_split("digits", "", split)
    return found.images, found.labels


@functools.cache
def class_means():
    images, labels = digits("train")
    return np.stack([images[labels == digit].reshape(-1, 192).mean(0) / 255 for digit in range(10)]).astype(np.float32)


class NearestMean(nnx.Module):
    def __init__(self):
        self.head = nnx.Linear(192, 10, rngs=nnx.Rngs(0))
        self.head.kernel[...] = jnp.asarray(BEHAVIOUR["sign"] * class_means().T)
        self.head.bias[...] = jnp.asarray(-np.square(class_means()).sum(1) / 2)

    def __call__(self, images):
        if BEHAVIOUR["forward"] == "rounded":
            images = jnp.round(255 * images) / 255
        return self.head(images.reshape(len(images), -1))


def exactly_robust(eps, examples=32):
    """NearestMean's share of test images that no change of `eps` in Linf, within [0, 1], can misclassify."""
    images, labels = (array[:examples] for array in digits("test"))
    pixels, means = images.reshape(examples, 1, -1) / 255, class_means().astype(float)
    slopes = means - means[labels, None]
    offsets = (np.square(means[labels, None]).sum(-1) - np.square(means).sum(-1)) / 2
    return float(((np.clip(pixels + eps * np.sign(slopes), 0, 1) * slopes).sum(-1) + offsets <= 0).all(-1).mean())


UNTRAINED = [
    "--config=quickstart",
    "--config.model.name=tests.commands.helpers:NearestMean",
    "--config.train.epochs=0",
    "--config.eval.suite=pgd",
    "--config.eval.norms=linf",
    "--config.eval.eps.linf=0.1",
    "--config.eval.examples=32",
]


def run_untrained(workdir, *flags):
    return main([*UNTRAINED, *flags, f"--workdir={workdir}"])


def read(path):
    return json.loads(path.read_text())


def edit(path, **changes):
    path.write_text(json.dumps(read(path) | changes))


def write_digits(path, *, test_shift=0, train_shift=0):
    """The digits as a user's own .npz. A shift makes the labels of that split wrong."""
    (train, train_labels), (test, test_labels) = digits("train"), digits("test")
    arrays = {"x_train": train[:64], "y_train": (train_labels[:64] + train_shift) % 10}
    np.savez(path, **arrays, x_test=test[:32], y_test=(test_labels[:32] + test_shift) % 10)
    return ["--config.data.name=custom", f"--config.data.dir={path}"]
