"""AWP: Wu et al., "Adversarial Weight Perturbation Helps Robust Generalization" (2020)."""

from typing import Any

import jax
import jax.numpy as jnp

from arobust.config.schema import AttackSettings
from arobust.runtime import modules
from arobust.runtime.modules import Weights
from arobust.training.attacker import Attacker
from arobust.training.objectives.base import Batch, Network, Objective


class Awp(Objective):
    """Minimises the loss of `inner` at weights that were moved uphill, each tensor by `gamma` times its own norm."""

    def __init__(self, inner: Objective, gamma: float, start_epoch: float) -> None:
        self.inner, self.gamma, self.start_epoch, self.radii = inner, gamma, start_epoch, inner.radii

    def init(self) -> Any:
        return self.inner.init()

    def attack(self, attacker: Attacker, batch: Batch) -> Any:
        return self.inner.attack(attacker, batch)

    def loss(self, network: Network, batch: Batch, attacked: Any) -> tuple[jax.Array, jax.Array]:
        return self.inner.loss(network, batch, attacked)

    def update(self, batch: Batch, attacked: Any, logits: jax.Array) -> Any:
        return self.inner.update(batch, attacked, logits)

    def _perturb_weights(self, params: Weights, gradients: Weights, epoch: jax.Array) -> Weights:
        gamma = jnp.where(epoch >= self.start_epoch, self.gamma, 0)

        def moved(weight: jax.Array, gradient: jax.Array) -> jax.Array:
            length = jnp.linalg.norm(gradient.ravel())
            move = gamma * jnp.linalg.norm(weight.ravel()) * (gradient / jnp.where(length == 0, 1, length))
            return weight + move.astype(weight.dtype)

        return {
            name: value if modules.is_norm_or_bias(name, value) else moved(value, gradients[name])
            for name, value in params.items()
        }

    def _unused_keys(self, attack: AttackSettings) -> dict[str, str]:
        return self.inner._unused_keys(attack)
