"""MART: Wang et al., "Improving Adversarial Robustness Requires Revisiting Misclassified Examples" (2020)."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from arobust.attacks import losses
from arobust.attacks.projected_gradient import NearbyPgd
from arobust.training.attacker import Attacker
from arobust.training.objectives.base import Batch, Network, Objective, check_weight


@dataclass(frozen=True)
class Mart(Objective):
    """Minimises CE - log(1 - top wrong probability) under attack, plus `beta` x KL x (1 - clean confidence)."""

    beta: float = 6.0

    def __post_init__(self) -> None:
        check_weight("beta", self.beta)

    def attack(self, attacker: Attacker, batch: Batch) -> jax.Array:
        return attacker.run(attacker.configured(NearbyPgd))

    def loss(self, network: Network, batch: Batch, attacked: jax.Array) -> tuple[jax.Array, jax.Array]:
        clean, logits = network(batch.images), network(attacked)
        top_wrong = jax.vmap(losses.without)(jax.nn.softmax(logits), batch.labels).max(-1)
        confidence = jax.vmap(losses.pick)(jax.nn.softmax(clean), batch.labels)
        # The constants are the authors', who also let the gradient flow through the weight.
        weighted = (1.0000001 - confidence) * jax.vmap(losses.kl_divergence)(clean, logits)
        return (batch.cross_entropy(logits) - jnp.log(1.0001 - top_wrong) + self.beta * weighted).mean(), logits
