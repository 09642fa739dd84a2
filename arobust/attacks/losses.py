"""Defines the losses that attacks maximise. Each takes the logits of a single example.

The losses that training minimises are in `training/objectives/`.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Logits = Float[Array, " classes"]

# Stands in for a logit of -inf. It is far below any real logit, and its square still fits in float32.
RULED_OUT = -1e9


def without_infinity(logits: Float[Array, "*batch classes"]) -> Float[Array, "*batch classes"]:
    """Replaces -inf, by which a model rules a class out, with a finite value that keeps losses and gradients finite."""
    return jnp.where(logits == -jnp.inf, RULED_OUT, logits)


def pick(logits: Logits, label: jax.Array) -> jax.Array:
    """Returns `logits[label]`, by a mask, since the gradient of indexing is a slow scatter."""
    return jnp.where(jnp.arange(len(logits)) == label, logits, 0).sum()


def without(logits: Logits, label: jax.Array) -> Logits:
    """Returns the logits with that of `label` set to -inf."""
    return jnp.where(jnp.arange(len(logits)) == label, -jnp.inf, logits)


def margin(logits: Logits, label: jax.Array) -> jax.Array:
    """Returns how far the best wrong class is ahead of the label. It is negative while the answer is right."""
    return without(logits, label).max() - pick(logits, label)


def lead(logits: Logits, label: jax.Array, target: jax.Array) -> jax.Array:
    """Returns how far the class `target` is ahead of the label."""
    return pick(logits, target) - pick(logits, label)


def against_the_rest(logits: Logits, label: jax.Array, target: jax.Array) -> Logits:
    """Gives the label the best logit but the target's, and rules out all other classes.

    Any attack that makes these logits wrong has made the target win, so it needs no targeted version.
    """
    classes = jnp.arange(len(logits))
    return jnp.where(classes == target, logits, jnp.where(classes == label, without(logits, target).max(), RULED_OUT))


def lead_or_log_odds(logits: Logits, label: jax.Array, target: jax.Array) -> jax.Array:
    """Returns the target's lead over the label, or the log-odds of a wrong answer if the target is the label."""
    return jnp.where(target == label, log_odds(logits, label), lead(logits, label, target))


def spread(logits: Logits) -> jax.Array:
    """Returns the denominator of the targeted DLR loss (Croce and Hein, 2020, equation 7), or 1 under 4 classes."""
    if len(logits) < 4:
        return jnp.float32(1)
    largest, rest = [], logits
    for _ in range(4):  # sorting's gradient is a scatter, which is slow
        largest.append(pick(logits, rest.argmax()))
        rest = without(rest, rest.argmax())
    return largest[0] - (largest[2] + largest[3]) / 2 + 1e-12


def untargeted_dlr(logits: Logits, label: jax.Array) -> jax.Array:
    """Returns the margin divided by (largest logit - third largest), as in Croce and Hein, 2020, equation 6.

    With two classes it is the margin itself.
    """
    if len(logits) < 3:
        return margin(logits, label)
    rest = without(logits, logits.argmax())
    return margin(logits, label) / (logits.max() - without(rest, rest.argmax()).max() + 1e-12)


def log_odds(logits: Logits, label: jax.Array) -> jax.Array:
    """Returns the log-odds of a wrong answer, which attacks use in place of the cross-entropy.

    The cross-entropy is its softplus, so the two rank points alike and their gradients point the same way. But in
    float32 the cross-entropy's gradient loses the label's part at a logit gap of 17, and is zero at 110.
    """
    return jax.nn.logsumexp(without(logits, label)) - pick(logits, label)


def against(logits: Logits, target: jax.Array) -> jax.Array:
    """Returns `log_odds` if `target` is a class, and the cross-entropy if it is a probability for each class."""
    return -(target * jax.nn.log_softmax(logits)).sum() if target.ndim else log_odds(logits, target)


def kl_divergence(clean: Logits, perturbed: Logits) -> jax.Array:
    """Returns KL(softmax(clean) || softmax(perturbed)), from log-probabilities so that underflow cannot give NaN."""
    log_p, log_q = jax.nn.log_softmax(clean), jax.nn.log_softmax(perturbed)
    return (jnp.exp(log_p) * (log_p - log_q)).sum()
