"""Objectives as a user would write them, with and without mistakes."""

import jax
import jax.numpy as jnp

import arobust


class Everything(arobust.Objective):
    """Uses options, two attacks, the random key, the epoch and a state."""

    def __init__(self, decay=0.5):
        self.decay, self.radii = decay, {"linf": 0.2, "l2": "1/2"}
        self.class_weights = 0.1 * jnp.ones(10)

    def init(self):
        return {"teacher": jnp.zeros(10), "steps": 0}

    def attack(self, attacker, batch):
        return {"linf": attacker.pgd(), "l2": attacker.apgd("l2", 0.5, steps=2).images}

    def loss(self, network, batch, attacked):
        share = jax.random.uniform(batch.key) / (1 + batch.epoch)
        logits = network(share * attacked["l2"] + (1 - share) * attacked["linf"])
        pull = self.class_weights * jnp.square(logits - batch.state["teacher"])
        return batch.cross_entropy(logits).mean() + pull.mean(), logits

    def update(self, batch, attacked, logits):
        teacher = self.decay * batch.state["teacher"] + (1 - self.decay) * logits.mean(0)
        return {"teacher": teacher, "steps": batch.state["steps"] + 1}


class NoLoss(arobust.Objective):
    pass


class NoLogits(arobust.Objective):
    def loss(self, network, batch, attacked):
        return batch.cross_entropy(network(attacked)).mean()


class Branches(arobust.Objective):
    def loss(self, network, batch, attacked):
        logits = network(attacked if batch.epoch > 1 else batch.images)
        return batch.cross_entropy(logits).mean(), logits


class GrowingState(Everything):
    def update(self, batch, attacked, logits):
        return batch.state | {"teacher": logits}
