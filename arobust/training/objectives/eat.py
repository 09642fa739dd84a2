"""E-AT: Croce and Hein, "Adversarial Robustness against Multiple and Single lp-Threat Models via Quick Fine-Tuning of
Robust Classifiers" (2022).

When the authors' code trains from scratch, its schedule misses norms and biases, which keep a rate of 1. Here all share
one rate, as they do there in fine-tuning.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from arobust.attacks.training_apgd import Strongest
from arobust.training.attacker import Attacker
from arobust.training.objectives.base import Batch, Network
from arobust.training.objectives.several_norms import SeveralNorms


class Tally(NamedTuple):
    """For each of the two norms, how many images were attacked since the run began, and how many were broken."""

    attacked: jax.Array
    broken: jax.Array

    @property
    def chances(self) -> jax.Array:
        """The probability of each norm, in proportion to its rate of success. It is 1/2 until both have been tried."""
        rates = self.broken / jnp.maximum(self.attacked, 1)
        return jnp.where((self.attacked > 0).all() & (rates.sum() > 0), rates / rates.sum(), 0.5)


class ExtremeNorms(SeveralNorms):
    """Attacks each batch in one of two norms, and more often in the one where the network is weaker."""

    def init(self) -> Tally:
        return Tally(jnp.zeros(2, jnp.uint32), jnp.zeros(2, jnp.uint32))

    def attack(self, attacker: Attacker, batch: Batch) -> tuple[jax.Array, Strongest]:
        choice = jax.random.choice(batch.key, 2, p=batch.state.chances)
        return choice, jax.lax.switch(choice, [partial(self.attack_in, norm, attacker) for norm in self.radii])

    def loss(
        self, network: Network, batch: Batch, attacked: tuple[jax.Array, Strongest]
    ) -> tuple[jax.Array, jax.Array]:
        logits = network(attacked[1].images)
        return batch.cross_entropy(logits).mean(), logits

    def update(self, batch: Batch, attacked: tuple[jax.Array, Strongest], logits: jax.Array) -> Tally:
        choice, found = attacked
        used, broken = jax.nn.one_hot(choice, 2, dtype=jnp.uint32), (~found.survived).sum(dtype=jnp.uint32)
        return Tally(batch.state.attacked + used * len(logits), batch.state.broken + used * broken)
