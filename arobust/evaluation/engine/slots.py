"""Steps and judges a batch of trials on the device. These are the functions that `driver.py` compiles.

A slot is one row of the batch. It holds one trial at a time, and is refilled with another when that one has ended.
"""

import functools
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from arobust.adapters.feedback import Feedback, query
from arobust.attacks import losses
from arobust.attacks.base import Attack, Trial, batch_loss, choose
from arobust.attacks.gradient_check import GradientCheck
from arobust.kernels.substitution import with_fast_convolutions

# Which point a trial is after. Under any goal but the first, it takes all of its steps.
Goal = Literal["first_success", "highest_loss", "last_point"]

# A margin below this share of the largest finite logit may change sign on other hardware. Such a point counts, but
# the trial goes on in search of a clearer one.
DECISIVE_MARGIN = 1e-5


class Status(NamedTuple):
    """Tells the driver how a slot's trial stands. It stays as it is once the trial has ended."""

    open: Any  # whether the trial is still running
    has_steps: Any  # whether it could go on, should the driver not confirm its success
    broken: Any  # whether it has found a feasible point that is misclassified, at the search's precision
    best_loss: Any  # the highest loss at a feasible point
    best_margin: Any  # the highest margin of a wrong class over the label at a feasible point
    error_rate: Any  # the share of a randomised model's draws that misclassified the point of highest loss
    zero_gradient: Any  # whether the gradient was exactly zero at the first point
    nonfinite_gradient: Any  # whether any gradient held a NaN or an infinity
    nonfinite_logits: Any  # whether the logits at any feasible point were no answer (see `is_answer`)
    infeasible_point: Any  # whether a user's attack proposed a point outside the ball or the box
    gradient_errors: Any  # The two errors that a `GradientCheck` measures. They stay NaN under any other attack.
    hidden_share: Any  # the share of the gradient that it found hidden in a dead zone, or 0 under any other attack


class Slots(NamedTuple):
    """Holds each slot's trial, the attack's state, the point that has best met its goal, and its status."""

    trial: Trial
    state: Any
    found: jax.Array
    status: Status


class Assignments(NamedTuple):
    """Tells each slot what to do at a refill.

    Where `load` is true, the slot starts the trial that the other fields describe, on the image that it already holds.
    Elsewhere it carries on if `keep` is true, even after a success, and gives up its trial if not.
    `key` is shared by all trials of the same variant. It is raw, since sharded typed keys cannot be donated.
    """

    load: Any
    keep: Any
    label: Any
    target: Any
    example: Any
    variant: Any
    key: Any

    @classmethod
    def idle(cls, size: int) -> "Assignments":
        return cls._make([*np.zeros((2, size), bool), *np.zeros((4, size), np.int32), np.zeros((size, 2), np.uint32)])


def is_answer(logits: Any) -> Any:
    """Returns whether the logits name a class. Some may be -inf, but not all, and none may be NaN or +inf."""
    return (logits < jnp.inf).all(-1) & (logits > -jnp.inf).any(-1)


def is_correct(logits: Any, labels: Any) -> Any:
    """Returns whether the label has the highest logit. Logits that are no answer are wrong, whatever `argmax` picks."""
    return (logits.argmax(-1) == labels) & is_answer(logits)


def _fresh(attack: Attack, assignment: Assignments, image: jax.Array) -> Slots:
    """Returns one slot at the start of the trial that `assignment` describes."""
    trial = Trial(image, assignment.label, assignment.target, jax.random.fold_in(assignment.key, assignment.example))
    no, worst, errors = jnp.bool_(False), jnp.float32(-jnp.inf), jnp.full(2, jnp.nan, jnp.float32)
    status = Status(assignment.load, assignment.load, no, worst, worst, worst, no, no, no, no, errors, jnp.float32(0))
    return Slots(trial, attack.init(trial), image, status)


def blank(attack: Attack, images: jax.ShapeDtypeStruct) -> Slots:
    """Returns the shapes and dtypes of the slots for a batch of images, without computing anything."""
    return jax.eval_shape(jax.vmap(_fresh, (None, 0, 0)), attack, Assignments.idle(len(images)), images)


def refill(attack: Attack, slots: Slots, assignments: Assignments) -> Slots:
    """Starts, resumes and gives up trials as `assignments` says."""

    def refill_one(slot: Slots, assignment: Assignments) -> Slots:
        status = slot.status._replace(open=assignment.keep, broken=slot.status.broken & slot.status.open)
        return choose(assignment.load, _fresh(attack, assignment, slot.trial.image), slot._replace(status=status))

    return jax.vmap(refill_one)(slots, assignments)


def advance(goal: Goal, function: Partial, attack: Attack, slots: Slots) -> Slots:
    """Runs one round: puts every slot's point through a JAX function, and responds to its answer."""
    was_open, fast = slots.status.open, Partial(with_fast_convolutions, function)
    for with_gradient in attack.queries:
        feedback = query(fast, batch_loss(attack, slots.trial), slots.state.point, with_gradient)
        slots = respond(goal, attack, slots, was_open, feedback)
    return slots


def respond(
    goal: Goal, attack: Attack, slots: Slots, was_open: Any, feedback: Feedback, error_rate: Any = None
) -> Slots:
    """Judges every slot's point by the model's answer to it, and lets the attack choose the next.

    A trial that had closed before this round (`was_open` is false) stays as it is, so that it can go on from there.
    """
    after = jax.vmap(functools.partial(_judge_and_update, goal, attack))(slots, feedback, error_rate)
    return after._replace(state=jax.vmap(choose)(was_open, after.state, slots.state))


def _judge_and_update(goal: Goal, attack: Attack, slot: Slots, feedback: Feedback, error_rate: Any) -> Slots:
    """Decides whether one slot's point meets the goal, notes any diagnostics, and moves its attack on."""
    trial, state, found, old = slot
    logits, loss, gradient = feedback
    answered, margin = is_answer(logits), losses.margin(losses.without_infinity(logits), trial.label)
    feasible = attack.threat.contains(state.point, trial.image)
    success = old.open & feasible & ~is_correct(logits, trial.label) & (goal == "first_success")
    if goal == "highest_loss":
        loss = jnp.where(jnp.isnan(loss), jnp.inf, loss)  # Logits that are no answer are the best outcome.
    is_kept = {"first_success": success, "highest_loss": feasible & (loss > old.best_loss), "last_point": True}[goal]
    marginal = answered & (margin <= DECISIVE_MARGIN * jnp.where(jnp.isfinite(logits), jnp.abs(logits), 0).max())
    new = old._replace(
        open=~attack.is_last(state) & (~success | marginal),
        has_steps=~attack.is_last(state),
        broken=old.broken | success,
        best_loss=jnp.fmax(old.best_loss, jnp.where(feasible, loss, -jnp.inf)),
        best_margin=jnp.fmax(old.best_margin, jnp.where(feasible, margin, -jnp.inf)),
        error_rate=old.error_rate if error_rate is None else jnp.where(is_kept, error_rate, old.error_rate),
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
    found = jnp.where(old.open & is_kept, state.point, found)
    state = attack.update(state, trial, feedback)
    if isinstance(attack, GradientCheck):
        new = new._replace(gradient_errors=attack.errors(state), hidden_share=state.hidden)
    return Slots(trial, state, found, choose(old.open, new, old))
