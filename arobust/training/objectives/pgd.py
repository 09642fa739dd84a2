"""Adversarial training: Madry et al., "Towards Deep Learning Models Resistant to Adversarial Attacks" (2018)."""

import jax

from arobust.training.objectives.base import Batch, Network, Objective


class PgdTraining(Objective):
    """Minimises the cross-entropy of the attacked images."""

    def loss(self, network: Network, batch: Batch, attacked: jax.Array) -> tuple[jax.Array, jax.Array]:
        logits = network(attacked)
        return batch.cross_entropy(logits).mean(), logits
