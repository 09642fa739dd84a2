"""TRADES: Zhang et al., "Theoretically Principled Trade-off between Robustness and Accuracy" (2019)."""

from dataclasses import dataclass

import jax

from arobust.adapters import modules
from arobust.attacks.losses import kl_divergence
from arobust.attacks.projected_gradient import TradesPgd
from arobust.config.schema import AttackSettings
from arobust.training.attacker import Attacker
from arobust.training.objectives.base import Batch, Network, Objective


@dataclass(frozen=True)
class Trades(Objective):
    """Minimises the clean cross-entropy, plus `trades_beta` times the divergence that the attack causes."""

    trades_beta: float

    def attack(self, attacker: Attacker, batch: Batch) -> jax.Array:
        if attacker.is_mixed:  # With CutMix, Rebuffi et al. (2021) climb the cross-entropy against the mixed label.
            return attacker.pgd()
        return attacker.run(attacker.configured(TradesPgd), target=attacker.logits)

    def loss(self, network: Network, batch: Batch, attacked: jax.Array) -> tuple[jax.Array, jax.Array]:
        # Three passes in the authors' order, each with its own dropout mask and update of the running statistics.
        clean, logits, clean_again = network(batch.images), network(attacked), network(batch.images)
        # Without dropout the two clean passes are equal, and using one of them saves a backward pass.
        reference = clean_again if modules.has_random_state(network.module) else clean
        divergence = jax.vmap(kl_divergence)(reference, logits).mean()
        return batch.cross_entropy(clean).mean() + self.trades_beta * divergence, logits

    def _unused_keys(self, attack: AttackSettings) -> dict[str, str]:
        reason = "TRADES in L2 always steps by 2 x eps / steps"
        return {"attack.relative_step_size": reason} if attack.norm == "l2" else {}
