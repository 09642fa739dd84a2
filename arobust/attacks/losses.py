"""Functions of one example's logits. Attacks maximise them."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Logits = Float[Array, " classes"]


def pick(logits: Logits, label: jax.Array) -> jax.Array:
    return jnp.where(jnp.arange(len(logits)) == label, logits, 0).sum()


def without(logits: Logits, label: jax.Array) -> Logits:
    return jnp.where(jnp.arange(len(logits)) == label, -jnp.inf, logits)


def margin(logits: Logits, label: jax.Array) -> jax.Array:
    """How far the best wrong class is ahead of the label."""
    return without(logits, label).max() - pick(logits, label)


def lead(logits: Logits, label: jax.Array, target: jax.Array) -> jax.Array:
    return pick(logits, target) - pick(logits, label)


def spread(logits: Logits) -> jax.Array:
    """The denominator of the targeted DLR loss (Croce and Hein, 2020, equation 7). With under 4 classes it is 1."""
    if len(logits) < 4:
        return jnp.float32(1)
    largest, rest = [], logits
    for _ in range(4):  # sorting's gradient is a scatter, which is slow
        largest.append(pick(logits, rest.argmax()))
        rest = without(rest, rest.argmax())
    return largest[0] - (largest[2] + largest[3]) / 2 + 1e-12


def log_odds(logits: Logits, label: jax.Array) -> jax.Array:
    """The log-odds of a wrong answer, which attacks use in place of the cross-entropy.

    The cross-entropy is its softplus, so the two rank points alike and their gradients point the same way. But in
    float32 the cross-entropy's gradient loses the label's part at a logit gap of 17, and is zero at 110.
    """
    return jax.nn.logsumexp(without(logits, label)) - pick(logits, label)


def kl_divergence(clean: Logits, perturbed: Logits) -> jax.Array:
    """KL(softmax(clean) || softmax(perturbed)), from log-probabilities so that an underflow cannot give NaN."""
    log_p, log_q = jax.nn.log_softmax(clean), jax.nn.log_softmax(perturbed)
    return (jnp.exp(log_p) * (log_p - log_q)).sum()
