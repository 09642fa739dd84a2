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
from arobust.attacks.base import Attack, Trial, as_seen, batch_loss, choose
from arobust.attacks.threats import ParametricThreat
from arobust.attacks.threats.base import in_box
from arobust.kernels.substitution import with_fast_convolutions

# Which point a trial is after: its first success, its success nearest to the image at whatever radius, its point of
# highest loss, or its last. Under any goal but the first, it takes all of its steps.
Goal = Literal["first_success", "smallest", "highest_loss", "all_steps"]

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
    least_size: Any  # under the goal "smallest", the distance of its nearest clear success


class Witness(NamedTuple):
    """Holds a point, and under a `ParametricThreat` the parameters from which it was rendered."""

    point: Any
    parameters: Any = None


class Slots(NamedTuple):
    """Holds each slot's trial, the attack's state, the point that has best met its goal, and its status."""

    trial: Trial
    state: Any
    found: Witness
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
    nearest: Any
    required: Any

    @classmethod
    def idle(cls, size: int, *, has_targets: bool = False) -> "Assignments":
        flags, numbers, keys = np.zeros((2, size), bool), np.zeros((4, size), np.int32), np.zeros((size, 2), np.uint32)
        required = np.zeros(size, np.int32) if has_targets else None
        return cls._make([*flags, *numbers, keys, np.full(size, np.inf, np.float32), required])


def is_answer(logits: Any) -> Any:
    """Returns whether the logits name a class. Some may be -inf, but not all, and none may be NaN or +inf."""
    return (logits < jnp.inf).all(-1) & (logits > -jnp.inf).any(-1)


def is_correct(logits: Any, labels: Any) -> Any:
    """Returns whether the label has the highest logit. Logits that are no answer are wrong, whatever `argmax` picks."""
    return (logits.argmax(-1) == labels) & is_answer(logits)


def withstands(logits: Any, labels: Any, required: Any) -> Any:
    """Returns whether an attack has failed: the label wins, or else the `required` class, if there is one, does not."""
    return is_correct(logits, labels) if required is None else ~is_correct(logits, required)


def _witness(attack: Attack, state: Any) -> Witness:
    return Witness(state.point, state.parameters if isinstance(attack.threat, ParametricThreat) else None)


def _fresh(attack: Attack, assignment: Assignments, image: jax.Array, partner: jax.Array | None) -> Slots:
    """Returns one slot at the start of the trial that `assignment` describes."""
    key = jax.random.fold_in(assignment.key, assignment.example)
    trial = Trial(image, assignment.label, assignment.target, key, assignment.required, assignment.nearest, partner)
    no, worst, errors = jnp.bool_(False), jnp.float32(-jnp.inf), jnp.full(2, jnp.nan, jnp.float32)
    load, state = assignment.load, attack.init(trial)
    status = Status(load, load, no, worst, worst, worst, no, no, no, no, errors, jnp.float32(0), -worst)
    return Slots(trial, state, _witness(attack, state), status)


def blank(attack: Attack, images: jax.ShapeDtypeStruct, *, has_targets: bool = False) -> Slots:
    """Returns the shapes and dtypes of the slots for a batch of images, without computing anything."""
    idle, partners = Assignments.idle(len(images), has_targets=has_targets), images if attack._needs_partner else None
    return jax.eval_shape(jax.vmap(_fresh, (None, 0, 0, 0)), attack, idle, images, partners)


def refill(attack: Attack, slots: Slots, assignments: Assignments) -> Slots:
    """Starts, resumes and gives up trials as `assignments` says."""

    def refill_one(slot: Slots, assignment: Assignments) -> Slots:
        status = slot.status._replace(open=assignment.keep, broken=slot.status.broken & slot.status.open)
        fresh = _fresh(attack, assignment, slot.trial.image, slot.trial.partner)
        return choose(assignment.load, fresh, slot._replace(status=status))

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


def respond_in_parts(
    goal: Goal,
    one_by_one: bool,
    attack: Attack,
    slots: Slots,
    was_open: Any,
    feedback: Feedback,
    error_rate: Any = None,
) -> Slots:
    """Does what `respond` does, on one device, but skips the parts of the batch in which no trial was open.

    On a CPU a part is one slot, so the work shrinks with the open trials. An accelerator gains more from a single part.
    """
    width = 1 if one_by_one else len(was_open)
    is_busy = was_open.reshape(-1, width).any(1)
    starts = width * jnp.flatnonzero(is_busy, size=len(is_busy))

    def read(tree: Any, start: jax.Array) -> Any:
        return jax.tree.map(lambda each: jax.lax.dynamic_slice_in_dim(each, start, width), tree)

    def written(whole: Any, part: Any, start: jax.Array) -> Any:
        return jax.tree.map(lambda old, new: jax.lax.dynamic_update_slice_in_dim(old, new, start, 0), whole, part)

    def respond_in(number: jax.Array, carried: Any) -> Any:
        # A part is written in the next turn, before any reading. In the other order XLA would copy the whole batch.
        whole, start = written(*carried), starts[number]
        part = read((Slots(slots.trial, *whole), was_open, feedback, error_rate), start)
        return whole, respond(goal, attack, *part)[1:], start

    first = slots[1:], read(slots[1:], starts[0]), starts[0]
    return Slots(slots.trial, *written(*jax.lax.fori_loop(0, is_busy.sum(), respond_in, first)))


def _judge_and_update(goal: Goal, attack: Attack, slot: Slots, feedback: Feedback, error_rate: Any) -> Slots:
    """Decides whether one slot's point meets the goal, notes any diagnostics, and moves its attack on."""
    trial, state, found, old = slot
    logits, loss, gradient = feedback
    usable, threat = losses.without_infinity(logits), attack.threat
    rivals = usable if trial.required is None else losses.against_the_rest(usable, trial.label, trial.required)
    answered, margin = is_answer(logits), losses.margin(rivals, trial.label)
    marginal = answered & (margin <= DECISIVE_MARGIN * jnp.where(jnp.isfinite(logits), jnp.abs(logits), 0).max())
    size, is_parametric = old.least_size, isinstance(threat, ParametricThreat)
    if is_parametric:
        feasible = in_box(state.point) & threat.allows(state.parameters, trial.image.shape)
    else:
        feasible = in_box(state.point) if goal == "smallest" else threat.contains(state.point, trial.image)
    success = old.open & feasible & ~withstands(logits, trial.label, trial.required)
    if goal == "smallest":
        size = jnp.where(success & ~marginal, jnp.minimum(threat.norm(state.point - trial.image), size), size)
        is_kept = (size < old.least_size) | (success & ~old.broken)
    elif goal == "first_success":
        is_kept = success
    else:
        loss = jnp.where(jnp.isnan(loss), jnp.inf, loss)  # Logits that are no answer are the best outcome.
        success, is_kept = jnp.bool_(False), (goal == "all_steps") | (feasible & (loss > old.best_loss))
    new = old._replace(
        open=~attack.is_last(state) & (~success | marginal | (goal == "smallest")),
        has_steps=~attack.is_last(state),
        broken=old.broken | success,
        best_loss=jnp.fmax(old.best_loss, jnp.where(feasible, loss, -jnp.inf)),
        best_margin=jnp.fmax(old.best_margin, jnp.where(feasible, margin, -jnp.inf)),
        error_rate=old.error_rate if error_rate is None else jnp.where(is_kept, error_rate, old.error_rate),
        nonfinite_logits=old.nonfinite_logits | (feasible & ~answered),
        infeasible_point=old.infeasible_point | (~feasible & (attack._is_users or is_parametric)),
        least_size=size,
    )
    if gradient is not None:
        slope = jnp.abs(gradient).sum()
        new = new._replace(
            zero_gradient=old.zero_gradient | ((state.step == 0) & ~success & (slope == 0)),
            nonfinite_gradient=old.nonfinite_gradient | ~jnp.isfinite(slope),
        )
        feedback = feedback._replace(gradient=jnp.where(jnp.isfinite(gradient), gradient, 0))
    found = choose(old.open & is_kept, _witness(attack, state), found)
    state = attack.update(state, trial, feedback._replace(logits=as_seen(attack, logits, trial)))
    return Slots(trial, state, found, choose(old.open, new._replace(**attack._findings(state)), old))
