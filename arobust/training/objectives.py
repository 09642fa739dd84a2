"""The training losses (vanilla, PGD and TRADES), and `perturb`, which attacks a training batch."""

from typing import TypeVar

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from arobust.attacks.base import Trial, run_steps
from arobust.attacks.losses import kl_divergence
from arobust.attacks.projected_gradient import Pgd, TradesPgd
from arobust.config.schema import TrainSettings
from arobust.runtime import modules

Batch = TypeVar("Batch")


def perturb(
    classifier: modules.Classifier,
    attack: Pgd,
    images: jax.Array,
    labels: jax.Array,
    keys: jax.Array,
    pieces: int,
) -> jax.Array:
    """Returns the attacked images. The batch is attacked in `pieces` parts in turn, so that each fits a CPU's cache."""

    def attack_piece(trials: Trial) -> jax.Array:
        if isinstance(attack, TradesPgd):
            trials = trials._replace(target=classifier(trials.image).astype(jnp.float32))
        return run_steps(classifier, attack, trials)

    trials = Trial(images, labels, labels, keys)
    if pieces == 1:
        return attack_piece(trials)
    return jax.lax.map(attack_piece, deal(trials, pieces)).swapaxes(0, 1).reshape(images.shape)


def deal(batch: Batch, pieces: int) -> Batch:
    """Splits a batch along a new first axis. Example i goes to piece i % `pieces`, so each piece spans all devices."""
    return jax.tree.map(lambda array: array.reshape(-1, pieces, *array.shape[1:]).swapaxes(0, 1), batch)


def loss_and_logits(
    settings: TrainSettings, model: nnx.Module, images: jax.Array, perturbed: jax.Array, labels: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the mean loss that `settings.method` names, and the logits of the perturbed images."""

    def forward(batch: jax.Array) -> jax.Array:
        return modules.logits(model, batch, training=True).astype(jnp.float32)

    if settings.method != "trades":
        logits = forward(perturbed)
        return _cross_entropy(logits, labels), logits

    # Three passes in the authors' order, each with its own dropout mask and update of the running statistics.
    clean, logits, clean_again = forward(images), forward(perturbed), forward(images)
    # Without dropout the two clean passes are equal, and using one of them saves a backward pass.
    reference = clean_again if modules.has_random_state(model) else clean
    divergence = jax.vmap(kl_divergence)(reference, logits).mean()
    return _cross_entropy(clean, labels) + settings.trades_beta * divergence, logits


def _cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
