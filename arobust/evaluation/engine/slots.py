"""Steps and judges a batch of trials on the device. These are the functions that `driver.py` compiles.

A slot is one row of the batch. It holds one trial at a time, and is refilled with another when that one has ended.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from arobust.attacks import losses
from arobust.attacks.base import Attack, Feedback, Trial, choose, query
from arobust.attacks.gradient_check import GradientCheck
from arobust.attacks.pytrees import in_32_bits
from arobust.kernels.substitution import with_fast_convolutions

# A margin below this share of the largest finite logit may change sign on other hardware. Such a point counts, but
# the trial goes on in search of a clearer one.
DECISIVE_MARGIN = 1e-5


class Status(NamedTuple):
    """Tells the driver how a slot's trial stands. It stays as it is once the trial has ended.

    Attributes:
        open: Whether the trial is still running.
        has_steps: Whether it could go on, should the driver not confirm its success.
        broken: Whether it has found a feasible point that is misclassified, at the search's precision.
        best_loss: The highest loss at a feasible point.
        best_margin: The highest lead of a wrong class over the label at a feasible point.
        zero_gradient: Whether the gradient was exactly zero at the first point.
        nonfinite_gradient: Whether any gradient held a NaN or an infinity.
        nonfinite_logits: Whether the logits at any feasible point were no answer (see `is_answer`).
        infeasible_point: Whether a user's attack proposed a point outside the ball or the box.
        gradient_errors: The two errors that a `GradientCheck` measures. They stay NaN under any other attack.
    """

    open: Any
    has_steps: Any
    broken: Any
    best_loss: Any
    best_margin: Any
    zero_gradient: Any
    nonfinite_gradient: Any
    nonfinite_logits: Any
    infeasible_point: Any
    gradient_errors: Any


class Slots(NamedTuple):
    """Holds each slot's trial, the attack's state, the latest adversarial point that it found, and its status."""

    trial: Trial
    state: Any
    adversarial: jax.Array
    status: Status


class Assignments(NamedTuple):
    """Tells each slot what to do at a refill.

    Where `load` is true, the slot starts the trial that the other fields describe, on the image that it already holds.
    Elsewhere it carries on if `keep` is true, even after a success, and gives up its trial if not.
    """

    load: Any
    keep: Any
    label: Any
    target: Any
    example: Any
    variant: Any


def is_answer(logits: Any) -> Any:
    """Returns whether the logits name a class. Some may be -inf, but not all, and none may be NaN or +inf."""
    return (logits < jnp.inf).all(-1) & (logits > -jnp.inf).any(-1)


def is_correct(logits: Any, labels: Any) -> Any:
    """Returns whether the label has the highest logit. Logits that are no answer are wrong, whatever `argmax` picks."""
    return (logits.argmax(-1) == labels) & is_answer(logits)


def _fresh(attack: Attack, key: jax.Array, assignment: Assignments, image: jax.Array) -> Slots:
    """Returns one slot at the start of the trial that `assignment` describes."""
    key = jax.random.fold_in(jax.random.fold_in(key, assignment.variant), assignment.example)
    trial, no, worst = Trial(image, assignment.label, assignment.target, key), jnp.bool_(False), jnp.float32(-jnp.inf)
    status = Status(
        assignment.load, assignment.load, no, worst, worst, no, no, no, no, jnp.full(2, jnp.nan, jnp.float32)
    )
    return Slots(trial, in_32_bits(attack).init(trial), image, status)


def blank(attack: Attack, key: jax.Array, assignments: Assignments, images: jax.ShapeDtypeStruct) -> Slots:
    """Returns the shapes and dtypes of the slots, without computing anything."""
    return jax.eval_shape(jax.vmap(_fresh, (None, None, 0, 0)), attack, key, assignments, images)


def refill(attack: Attack, key: jax.Array, slots: Slots, assignments: Assignments) -> Slots:
    """Starts, resumes and gives up trials as `assignments` says."""

    def refill_one(slot: Slots, assignment: Assignments) -> Slots:
        status = slot.status._replace(open=assignment.keep, broken=slot.status.broken & slot.status.open)
        return choose(assignment.load, _fresh(attack, key, assignment, slot.trial.image), slot._replace(status=status))

    return jax.vmap(refill_one)(slots, assignments)


def advance(classifier: Partial, attack: Attack, slots: Slots) -> Slots:
    """Runs one round: puts every slot's point through the model, judges it, and lets the attack choose the next."""
    attack, before, fast = in_32_bits(attack), slots, Partial(with_fast_convolutions, classifier)
    for with_gradient in attack.queries:
        feedback = query(fast, attack, slots.state.point, slots.trial, with_gradient, allow_infinity=True)
        slots = respond(attack, slots, feedback)
    return hold_closed(before, slots)


def hold_closed(before: Slots, after: Slots) -> Slots:
    """Undoes a round for the trials that had closed before it, so that they can go on from where they stopped."""
    return after._replace(state=jax.vmap(choose)(before.status.open, after.state, before.state))


def respond(attack: Attack, slots: Slots, feedback: Feedback) -> Slots:
    """Judges every slot's point by the model's answer to it, and lets the attack choose the next."""
    return jax.vmap(_judge_and_update, (None, 0, 0))(in_32_bits(attack), slots, feedback)


def _judge_and_update(attack: Attack, slot: Slots, feedback: Feedback) -> Slots:
    """Decides whether one slot's point is adversarial, notes any symptoms, and moves its attack on."""
    trial, state, adversarial, old = slot
    logits, gradient = feedback.logits, feedback.gradient
    answered, margin = is_answer(logits), losses.margin(losses.without_infinity(logits), trial.label)
    feasible = attack.threat.contains(state.point, trial.image)
    success = old.open & feasible & ~is_correct(logits, trial.label)
    marginal = answered & (margin <= DECISIVE_MARGIN * jnp.where(jnp.isfinite(logits), jnp.abs(logits), 0).max())
    new = old._replace(
        open=~attack.is_last(state) & (~success | marginal),
        has_steps=~attack.is_last(state),
        broken=old.broken | success,
        best_loss=jnp.fmax(old.best_loss, jnp.where(feasible, feedback.loss, -jnp.inf)),
        best_margin=jnp.fmax(old.best_margin, jnp.where(feasible, margin, -jnp.inf)),
        nonfinite_logits=old.nonfinite_logits | (feasible & ~answered),
        infeasible_point=old.infeasible_point | ~feasible if attack._is_users else old.infeasible_point,
    )
    if gradient is not None:
        size = jnp.abs(gradient).sum()
        new = new._replace(
            zero_gradient=old.zero_gradient | ((state.step == 0) & ~success & (size == 0)),
            nonfinite_gradient=old.nonfinite_gradient | ~jnp.isfinite(size),
        )
        feedback = feedback._replace(gradient=jnp.where(jnp.isfinite(gradient), gradient, 0))
    adversarial = jnp.where(success, state.point, adversarial)
    state = attack.update(state, trial, feedback)
    if isinstance(attack, GradientCheck):
        new = new._replace(gradient_errors=attack.errors(state))
    return Slots(trial, state, adversarial, choose(old.open, new, old))
