"""Small models with known answers, and other things that several tests use."""

import re
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from arobust.config import config_files, parsing
from arobust.models import layers
from arobust.runs import checkpoint_files
from arobust.runtime import files

ROOT = Path(__file__).resolve().parents[1]
ORDERS = {"linf": np.inf, "l2": 2, "l1": 1, "l0": 0}

# A linear model that, on a gray image, is 0.35 from its boundary. It breaks at 0.35 over the dual norm of w.
GRAY = np.full((1, 8, 8, 3), 0.5, np.float32)
ZERO = np.zeros(1, np.int32)
W = np.zeros((8, 8, 3), np.float32)
W[1, 2, 0], W[3, 3, 1], W[5, 0, 2], W[6, 7, 0] = 3, 2, 1, 1


def linear(images):
    lead = 0.35 - ((images - 0.5) * W).sum(axis=(1, 2, 3))
    return jnp.stack([lead, 0 * lead, 0 * lead - 10, 0 * lead - 11], axis=-1)


class Linear(nnx.Module):
    """By default it equals `linear`. Its constants are weights, so that its variants share their compiled programs.

    `others` are the logits of the wrong classes. Unless `gradient` is 1, images whose first pixel is above 0.25 are
    rounded to 8 bits, and their gradient is multiplied by it.
    """

    def __init__(self, kernel=W, bias=3.85, mean=0.0, std=1.0, scale=1.0, others=(0, -10, -11), gradient=1.0):
        self.kernel, self.bias, self.mean, self.std, self.scale, self.others, self.gradient = (
            nnx.Variable(jnp.asarray(np.float32(value))) for value in (kernel, bias, mean, std, scale, others, gradient)
        )

    def __call__(self, images):
        masked = jnp.round(images * 255) / 255 + self.gradient[...] * (images - jax.lax.stop_gradient(images))
        images = jnp.where((self.gradient[...] != 1) & (images[:, :1, :1, :1] > 0.25), masked, images)
        normalised = (images - self.mean[...]) / self.std[...]
        lead = self.bias[...] - (normalised * self.kernel[...]).sum(axis=(1, 2, 3))
        return self.scale[...] * jnp.column_stack([lead, jnp.tile(self.others[...], (len(images), 1))])


def breaking_radii(logits, weights, norm):
    """For a linear model, away from the box: the least gap to another class, over the dual norm of its slope."""
    labels, dual = logits.argmax(-1), {"linf": 1, "l2": 2, "l1": np.inf}[norm]
    slopes = np.linalg.norm(weights.T[labels, None] - weights.T, dual, axis=-1)
    return np.where(slopes > 0, (logits.max(-1, keepdims=True) - logits) / (slopes + 1e-30), np.inf).min(-1)


def random_linear(shape=(6, 6, 3), classes=5, examples=24, seed=0):
    """A linear model, images far from the walls of the box, the model's own labels, and its weights."""
    rng = np.random.default_rng(seed)
    weights = rng.standard_normal((np.prod(shape), classes), np.float32)
    images = rng.uniform(0.4, 0.6, (examples, *shape)).astype(np.float32)

    def model(images):
        return (images.reshape(len(images), -1) - 0.5) @ weights

    return model, images, model(images).argmax(-1), weights


def distances(points, images, norm):
    delta = np.asarray(points, np.float64) - np.asarray(images, np.float64)
    return np.linalg.norm(delta.reshape(len(delta), -1), ORDERS[norm], axis=1)


def assert_feasible(points, images, norm, eps):
    assert 0 <= np.min(points) <= np.max(points) <= 1
    assert distances(points, images, norm).max() <= eps * (1 + 1e-5) + 1e-7


def relative_error(found, expected):
    found, expected = (np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(t)]) for t in (found, expected))
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


class TinyNet(nnx.Module):
    """For 8x8 images, with all the state that a network can have."""

    def __init__(self, num_classes=10, seed=0, dropout=0.2):
        rngs = nnx.Rngs(seed)
        self.conv = layers.ConvNorm(3, 4, 3, stride=2, activation=jnp.tanh, rngs=rngs)
        self.dropout = nnx.Dropout(dropout, rngs=rngs) if dropout else None
        self.head = layers.Dense(64, num_classes, rngs=rngs)

    def __call__(self, images):
        x = self.conv(images).reshape(len(images), -1)
        return self.head(x if self.dropout is None else self.dropout(x))


# Two epochs of three steps each.
TINY_RUN = {
    "model.name": "tests.helpers:TinyNet",
    "data.train_examples": 48,
    "train.batch_size": 16,
    "train.epochs": 2,
    "train.monitor_every_epochs": 0,
    "train.log_every_steps": 2,
    "attack.steps": 4,
    "eval.suite": "pgd",
    "eval.examples": 16,
    "eval.norms": "linf",
}


def tiny_config(**changes):
    """Keys are spelt with double underscores for dots."""
    overrides = TINY_RUN | {key.replace("__", "."): value for key, value in changes.items()}
    return parsing.to_config(parsing.choose(config_files.load_settings("quickstart"), overrides))


def tiny_flags(**changes):
    """`tiny_config` for the command line."""
    overrides = TINY_RUN | {key.replace("__", "."): value for key, value in changes.items()}
    return ["--config=quickstart", *(f"--config.{key}={value}" for key, value in overrides.items())]


def final_state(workdir):
    items = checkpoint_files.read_newest(workdir / "checkpoints", ("weights", "optimizer"))
    return {name: items[name] for name in ("step", "weights", "optimizer")}


def results_and_folder(run):
    results = files.read_json(run / "results.json")
    return results, run / "evaluations" / results["evaluation"]


def verdicts(run):
    return files.read_arrays(results_and_folder(run)[1] / "verdicts.npz")


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def example_from_the_manual(name):
    """Runs the manual's Python block that starts with "# <name>.py", and returns what it defines."""
    pages = "".join(path.read_text() for path in ROOT.glob("docs/*.md"))
    [source], module = re.findall(rf"```python\n(# {name}\.py\n.*?)```", pages, re.DOTALL), types.ModuleType(name)
    exec(source, vars(module))
    return module
