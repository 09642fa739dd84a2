import jax
import jax.numpy as jnp
import numpy as np
import pytest

from arobust.training import soft_labels
from arobust.training.objectives.base import Batch


def test_the_cutmix_box_is_deepminds():
    expected = np.zeros((32, 32), bool)
    expected[:12, 22:] = True
    box = soft_labels.box(32, jnp.float32(0.75), jnp.array([4, 30]))
    assert (box == expected).all() and 1 - box.mean() == 0.8828125


def test_a_mixed_label_gives_each_class_its_share_of_the_pixels():
    labels = np.arange(6)
    images = np.broadcast_to(labels[:, None, None, None], (6, 8, 8, 3)).astype(np.uint8)
    keys = jax.random.split(jax.random.key(0), 20)
    mixed, targets = jax.jit(jax.vmap(lambda key: soft_labels.cutmix(key, jnp.asarray(images), labels, 6)))(keys)
    np.testing.assert_allclose(targets, (np.asarray(mixed)[..., None] == labels).mean(axis=(2, 3, 4)), atol=1e-6)
    assert 0.3 < (targets.max(-1) < 1).mean() < 1


def test_label_smoothing_gives_the_published_loss():
    labels = jnp.array([0])
    batch = Batch(None, labels, soft_labels.smoothed(labels, 3, 0.1), None, None, ())
    assert batch.cross_entropy(jnp.log(jnp.array([[0.7, 0.2, 0.1]]))) == pytest.approx(0.463297, abs=1e-6)
