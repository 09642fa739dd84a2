"""Makes a suite of a user's own `Attack`, checks that the driver can run it, and recognises when it was edited."""

import re
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from arobust.attacks.base import Attack, Feedback, Trial
from arobust.attacks.pytrees import in_32_bits, shapes_and_dtypes
from arobust.attacks.threats import BALLS, Threat, require_norm
from arobust.errors import UserError
from arobust.evaluation.engine.stages import Column, Stage
from arobust.runtime import failures

# A subclass of `Attack` whose other fields have defaults, or any function that makes an attack.
AttackMaker = Callable[[Threat], Attack]

# A user's column that starts like one of ours gets a prefix, so that names stay unique.
_TAKEN = ("pgd", "dense_pgd", "autoattack", "fast", "rand", "curve")


def suite_name(make: AttackMaker) -> str:
    """Returns the "package.module:name" under which `eval.suite` would name this attack."""
    named: Any = getattr(make, "func", make)  # `functools.partial` has no name of its own
    return f"{named.__module__}:{getattr(named, '__qualname__', type(named).__name__)}"


def columns(make: AttackMaker, threat: Threat, classes: int) -> list[Column]:
    """Returns the attack's one column, which is named after its class: `CarliniWagner` gives `carlini_wagner_linf`."""
    try:
        attack = make(threat)
    except TypeError as error:
        raise UserError(
            f"The attack {suite_name(make)} cannot be made from a threat model alone: {error}.\n"
            "Define init, loss and update, and give `steps` and every other field a default."
        ) from error
    if not isinstance(attack, Attack):
        raise UserError(f"{suite_name(make)} must make an arobust.attacks.Attack, not a {type(attack).__name__}.")
    require_norm(threat, BALLS, f"The attack {type(attack).__name__}")  # Elsewhere its points would prove nothing.
    name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(attack).__name__).strip("_").lower()
    name = f"own_{name}" if name.startswith(_TAKEN) or name == "distance" else name
    # A new class each time, since `jit` would reuse its programs after a change in a global that the attack reads.
    fresh: Any = object.__new__(type(type(attack).__name__, (type(attack),), {"_is_users": True}))
    vars(fresh).update(vars(attack))
    return [Column(name, threat, (Stage(name, fresh),))]


def is_own(column: Column) -> bool:
    return column.stages[0].attack._is_users


def revision(made: Sequence[Column], image_shape: tuple[int, ...], classes: int, has_targets: bool) -> int:
    """Traces each column's attack, raises if it does not work, and returns a checksum of what it computes."""
    checksum = 0
    for attack in (column.stages[0].attack for column in made):
        image, label = jnp.zeros(image_shape, jnp.float32), jnp.int32(0)
        try:
            trial = Trial(image, label, label, jax.random.PRNGKey(0), label if has_targets else None)
            program = jax.make_jaxpr(_one_round)(attack, trial, jnp.zeros(classes, jnp.float32))
        except UserError:
            raise
        except Exception as error:
            raise UserError(
                f"The attack {type(attack).__name__} failed with {type(error).__name__}: {failures.first_line(error)}\n"
                "Its methods take one example and are compiled, with its fields traced, so use JAX's functions in them."
            ) from error
        checksum = zlib.crc32(re.sub(r"0x[0-9a-f]+", "", str(program)).encode(), checksum)
        for value in (*program.consts, *jax.tree.leaves(attack)):
            checksum = zlib.crc32(np.asarray(value).tobytes(), checksum)
    return checksum


def _one_round(attack: Attack, trial: Trial, logits: jax.Array) -> Any:
    attack, name = in_32_bits(attack), type(attack).__name__
    first = state = attack.init(trial)
    if jnp.shape(getattr(state, "point", 0)) != trial.image.shape or not hasattr(state, "step"):
        raise UserError(f"The state of {name} must be a NamedTuple with a `point` of the image's shape, and a `step`.")
    loss, slope = jax.value_and_grad(attack.loss)(logits, trial)
    for with_gradient in attack.queries:
        state = attack.update(state, trial, Feedback(logits, loss, trial.image if with_gradient else None))
    before, after = shapes_and_dtypes(first), shapes_and_dtypes(state)
    if before != after:
        raise UserError(f"{name}.update must keep the state's shapes and dtypes. It turns {before} into {after}.")
    return state, slope, attack.is_last(state)
