"""Implements AWP: Wu et al., "Adversarial Weight Perturbation Helps Robust Generalization" (2020)."""

import jax
import jax.numpy as jnp

from arobust.adapters.modules import Weights, is_norm_or_bias
from arobust.config.schema import TrainSettings


def perturb(params: Weights, gradients: Weights, train: TrainSettings, epoch: jax.Array) -> Weights:
    """Returns the weights with each kernel moved along its gradient, by `train.awp_gamma` times its own norm."""
    gamma = jnp.where(epoch >= train.awp_start_epoch, train.awp_gamma, 0)

    def moved(weight: jax.Array, gradient: jax.Array) -> jax.Array:
        length = jnp.linalg.norm(gradient.ravel())
        move = gamma * jnp.linalg.norm(weight.ravel()) * (gradient / jnp.where(length == 0, 1, length))
        return weight + move.astype(weight.dtype)

    kernels = [name for name, value in params.items() if not is_norm_or_bias(name, value)]
    return params | {name: moved(params[name], gradients[name]) for name in kernels}
