"""The device's half of the driver: a fixed batch of trials, stepped and judged together."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from arobust.attacks import losses
from arobust.attacks.base import Attack, Trial, query

# A margin below this share of the largest logit may change sign on other hardware. Such a point counts, but the
# trial goes on in search of a clearer one.
DECISIVE_MARGIN = 1e-5


class Status(NamedTuple):
    """What the host reads of a slot. It stays as it is once the slot has closed."""

    open: Any
    broken: Any
    best_loss: Any
    zero_gradient: Any
    nonfinite_gradient: Any
    nonfinite_logits: Any


class Slots(NamedTuple):
    trial: Trial
    state: Any
    adversarial: jax.Array
    status: Status


class Orders(NamedTuple):
    """What the host puts into the slots where `load` is true. `keep` is false for those that are to close."""

    load: Any
    keep: Any
    image: Any
    label: Any
    target: Any
    example: Any
    variant: Any


def is_correct(logits: Any, labels: Any) -> Any:
    """NaNs and infinities are no answer, although `argmax` may happen to pick the label among them."""
    return (logits.argmax(-1) == labels) & (abs(logits) < jnp.inf).all(-1)


def _choose(condition: jax.Array, new: Any, old: Any) -> Any:
    return jax.tree.map(partial(jnp.where, condition), new, old)


def _fresh(attack: Attack, key: jax.Array, order: Orders) -> Slots:
    key = jax.random.fold_in(jax.random.fold_in(key, order.variant), order.example)
    trial, no = Trial(order.image, order.label, order.target, key), jnp.bool_(False)
    return Slots(trial, attack.init(trial), order.image, Status(order.load, no, jnp.float32(-jnp.inf), no, no, no))


def blank(attack: Attack, key: jax.Array, orders: Orders) -> Slots:
    """The shapes and dtypes of the slots."""
    return jax.eval_shape(jax.vmap(_fresh, (None, None, 0)), attack, key, orders)


def refill(attack: Attack, key: jax.Array, slots: Slots, orders: Orders) -> Slots:
    def refill_one(slot: Slots, order: Orders) -> Slots:
        kept = slot._replace(status=slot.status._replace(open=slot.status.open & order.keep))
        return _choose(order.load, _fresh(attack, key, order), kept)

    return jax.vmap(refill_one)(slots, orders)


def advance(classifier: Partial, attack: Attack, slots: Slots) -> Slots:
    """Puts every slot's point through the model, judges it, and lets the attack choose the next."""

    def advance_one(slot: Slots, feedback: Any) -> Slots:
        trial, state, adversarial, old = slot
        logits, gradient = feedback.logits, feedback.gradient
        finite_logits = jnp.isfinite(logits).all()
        feasible = attack.threat.contains(state.point, trial.image)
        success = old.open & feasible & ~is_correct(logits, trial.label)
        marginal = losses.margin(logits, trial.label) <= DECISIVE_MARGIN * jnp.abs(logits).max()
        new = old._replace(
            open=~attack.is_last(state) & ~(success & ~(marginal & finite_logits)),
            broken=old.broken | success,
            best_loss=jnp.fmax(old.best_loss, jnp.where(feasible, feedback.loss, -jnp.inf)),
            nonfinite_logits=old.nonfinite_logits | ~finite_logits,
        )
        if gradient is not None:
            finite = jnp.isfinite(gradient)
            new = new._replace(
                zero_gradient=old.zero_gradient | ((state.step == 0) & ~success & (gradient == 0).all()),
                nonfinite_gradient=old.nonfinite_gradient | ~finite.all(),
            )
            feedback = feedback._replace(gradient=jnp.where(finite, gradient, 0))
        adversarial = jnp.where(success, state.point, adversarial)
        return Slots(trial, attack.update(state, trial, feedback), adversarial, _choose(old.open, new, old))

    return jax.vmap(advance_one)(slots, query(classifier, attack, slots.state.point, slots.trial))
