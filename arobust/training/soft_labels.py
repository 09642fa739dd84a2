"""CutMix (Yun et al., 2019) and label smoothing, both of which turn a class into a probability for each class."""

import jax
import jax.numpy as jnp


def cutmix(key: jax.Array, images: jax.Array, labels: jax.Array, classes: int) -> tuple[jax.Array, jax.Array]:
    """Fills one random box of every image from another image of the batch. Returns them and their mixed labels."""
    size_key, centre_key, partner_key = jax.random.split(key, 3)
    side = images.shape[1]
    inside = box(side, jax.random.uniform(size_key, (), jnp.float32), jax.random.randint(centre_key, (2,), 0, side))
    partners = jax.random.permutation(partner_key, len(images))
    own, share = jax.nn.one_hot(labels, classes, dtype=jnp.float32), inside.mean(dtype=jnp.float32)
    return jnp.where(inside[..., None], images[partners], images), (1 - share) * own + share * own[partners]


def box(side: int, kept: jax.Array, centre: jax.Array) -> jax.Array:
    """Returns the mask of a square around `centre` that would leave about the share `kept`, cut to the image."""
    half = jnp.floor(side * jnp.sqrt(1 - kept)).astype(jnp.int32) // 2
    offsets = jnp.arange(side) - centre[:, None]
    rows, columns = (-half <= offsets) & (offsets < half)
    return rows[:, None] & columns


def smoothed(targets: jax.Array, classes: int, smoothing: float) -> jax.Array | None:
    """Spreads the share `smoothing` of each label, plain or mixed, over all classes. None if they stay plain."""
    if targets.ndim == 1:
        if not smoothing:
            return None
        targets = jax.nn.one_hot(targets, classes, dtype=jnp.float32)
    return (1 - smoothing) * targets + smoothing / classes
