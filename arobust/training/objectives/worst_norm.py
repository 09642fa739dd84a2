"""MAX: Tramèr and Boneh, "Adversarial Training and Robustness for Multiple Perturbations" (2019)."""

import functools

import jax

from arobust.attacks.training_apgd import stronger
from arobust.training.attacker import Attacker
from arobust.training.objectives.base import Batch
from arobust.training.objectives.pgd import PgdTraining
from arobust.training.objectives.several_norms import SeveralNorms


class WorstNorm(SeveralNorms, PgdTraining):
    """Attacks in every norm, and trains on whichever attack gives each image the highest loss."""

    is_for_a_pair = False

    def attack(self, attacker: Attacker, batch: Batch) -> jax.Array:
        return functools.reduce(stronger, (self.attack_in(norm, attacker) for norm in self.radii)).images
