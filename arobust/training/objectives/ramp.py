"""RAMP's loss: Jiang and Singh, "RAMP: Boosting Adversarial Robustness Against Multiple lp Perturbations" (2024).

The paper's other half, gradient projection, is left out. The authors use it only when they train from scratch.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from arobust.attacks.losses import kl_divergence
from arobust.attacks.training_apgd import stronger
from arobust.training.attacker import Attacker
from arobust.training.objectives.base import Batch, Network, check_weight
from arobust.training.objectives.several_norms import SeveralNorms


@dataclass(eq=False)
class Ramp(SeveralNorms):
    """Trains on the stronger of two attacks, plus KL(first || second) between the predictions under each.

    The KL term counts only the images that the first attack leaves correctly classified.

    `pairing_weight` is the paper's λ. Its text gives 2, and 0.5 for fine-tuning; its scripts use 5 and 1.5.
    """

    pairing_weight: float = 2.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_weight("pairing_weight", self.pairing_weight)

    def attack(self, attacker: Attacker, batch: Batch) -> tuple[jax.Array, ...]:
        first, second = (self.attack_in(norm, attacker) for norm in self.radii)
        return second.images, first.images, stronger(first, second).images  # the authors' order of passes

    def loss(self, network: Network, batch: Batch, attacked: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        second, first, worse = (network(images) for images in attacked)
        is_right = first.argmax(-1) == batch.labels
        pairing = (is_right * jax.vmap(kl_divergence)(first, second)).sum() / jnp.maximum(is_right.sum(), 1)
        return batch.cross_entropy(worse).mean() + self.pairing_weight * pairing, worse
