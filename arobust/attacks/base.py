"""Defines `Attack`, the base of all attacks: a rule that says, for one example, which point to try next.

An attack never calls the model and never declares success. A driver does both: `run_steps` for training, and
`arobust.evaluation.engine.driver` for evaluation.
"""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Float

from arobust.adapters.feedback import Feedback, query
from arobust.attacks.losses import against_the_rest, without_infinity
from arobust.attacks.pytrees import pytree
from arobust.attacks.threats import BALLS, Image, require_norm

T = TypeVar("T")

ITERATION_SCOPE = "attack"  # names an attack's loop in profiles and in compiled programs


class Trial(NamedTuple):
    """A trial is one run of an attack on one example.

    Attributes:
        image: The clean image.
        label: Its class.
        target: Whatever else the loss needs, such as a class to reach. The label itself means an untargeted trial.
        key: The source of all of the trial's randomness.
        required: Under `evaluate(targets=...)`, the only class that counts as a success. `target` is that class too.
        nearest: In a search for the nearest point, the least distance that earlier attacks found, or infinity.
        partner: For an attack that asks for one, another test image that the model does not give this label.
    """

    image: Image
    label: jax.Array
    target: jax.Array
    key: jax.Array
    required: Any = None
    nearest: Any = None
    partner: Any = None


@dataclass_transform(frozen_default=True)
@pytree
class Attack(abc.ABC):
    """An attack proposes points for one example, and learns from the model's answer to each.

    Define `init`, `loss` and `update`, and pass the subclass to `evaluate` as its `suite`. arobust compiles those
    methods, runs them on batches, calls the model, and alone decides whether a point is adversarial.

    A subclass is a frozen dataclass, without a decorator. Its numeric fields are traced, so they may be used in JAX's
    arithmetic but not in Python's `if` or `range`. Its state is a NamedTuple whose shapes and dtypes never change, with
    at least the fields `point` (the next image to try) and `step` (how many steps were taken).

    Attributes:
        threat: The ball around the image, within [0, 1]. It has the radius `eps`, the norm's `name`, and the methods
            `sample(key, image)`, `ascent(gradient, point, size)`, `project(point, image)` and `norm(delta)`.
        steps: The number of steps in a full trial.
        queries: For each model query in one round of the attack, whether it needs the gradient. `update` is called
            after each query. Most attacks make one query a round.
        norms: The names of the norms that the attack has a rule for; it refuses others. None means any norm ball, and
            suits an attack that uses only the threat model's own methods.

    Example:
        >>> import arobust, numpy as np
        >>> class State(NamedTuple):
        ...     point: jax.Array
        ...     step: jax.Array
        >>> class Fgsm(arobust.attacks.Attack):
        ...     steps: int = 1
        ...     def init(self, trial):
        ...         return State(trial.image, jnp.int32(0))
        ...     def loss(self, logits, trial):
        ...         return -jax.nn.log_softmax(logits)[trial.label]
        ...     def update(self, state, trial, feedback):
        ...         move = self.threat.ascent(feedback.gradient, state.point, self.threat.eps)
        ...         return State(self.threat.project(state.point + move, trial.image), state.step + 1)
        >>> images = np.stack([np.full((4, 4, 3), level) for level in (0.55, 0.9)])
        >>> arobust.evaluate(lambda x: x.mean((1, 2, 3)) - 0.5, images, [1, 1], eps={"linf": 0.1}, suite=Fgsm).accuracy
        {'clean': 1.0, 'fgsm_linf': 0.5, 'worst_case': 0.5}
    """

    threat: Any
    steps: Any
    queries: ClassVar[tuple[bool, ...]] = (True,)
    norms: ClassVar[tuple[str, ...] | None] = None
    _is_users: ClassVar[bool] = False  # A user is told of points outside the ball. FAB and APGD in L1 mean to try some.
    _needs_partner: ClassVar[bool] = False  # whether its trials get a `partner`

    def __init_subclass__(cls) -> None:
        pytree(cls)

    def __post_init__(self) -> None:
        require_norm(self.threat, BALLS if self.norms is None else self.norms, f"The attack {type(self).__name__}")

    @abc.abstractmethod
    def init(self, trial: Trial) -> Any:
        """Returns the first state. `trial` has the clean `image`, its `label` and a random `key`."""

    @abc.abstractmethod
    def loss(self, logits: Float[Array, " classes"], trial: Trial) -> Float[Array, ""]:
        """Returns the value that the attack maximises, given one example's logits."""

    @abc.abstractmethod
    def update(self, state: Any, trial: Trial, feedback: Feedback) -> Any:
        """Returns the next state, given the `logits`, `loss` and `gradient` at `state.point` in `feedback`."""

    def is_last(self, state: Any) -> jax.Array:
        """Returns whether this state's point is the last one to try."""
        return state.step >= self.steps

    @property
    def rounds(self) -> Any:
        """Counts the rounds in a full trial: one for the start, and one for each step."""
        return self.steps + 1

    def _findings(self, state: Any) -> dict[str, jax.Array]:
        """Returns what the attack itself has measured, as fields of the driver's `Status`."""
        return {}


def choose(condition: jax.Array, if_true: T, if_false: T) -> T:
    """Selects one of two pytrees of the same structure, by a traced condition."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def batch_loss(attack: Attack, trials: Trial) -> Partial:
    """Returns the function from a batch's logits to the attack's losses. A logit of -inf gets a finite stand-in."""
    return Partial(_batch_loss, attack, trials)


def _batch_loss(attack: Attack, trials: Trial, logits: jax.Array) -> jax.Array:
    return jax.vmap(attack.loss)(jax.vmap(as_seen, (None, 0, 0))(attack, without_infinity(logits), trials), trials)


def as_seen(attack: Attack, logits: jax.Array, trial: Trial) -> jax.Array:
    """Returns the logits that the attack works with. A user's attack always gets the model's own."""
    if trial.required is None or attack._is_users:
        return logits
    return against_the_rest(logits, trial.label, trial.required)


def run_steps(classifier: Callable[[jax.Array], jax.Array], attack: Attack, trials: Trial) -> jax.Array:
    """Takes all of an attack's steps on a batch, in one compiled loop, and returns the last points.

    An example that met a non-finite gradient comes back as NaN, so that it cannot pass for a failed attack.
    """

    def step(_: jax.Array, carry: tuple[Any, jax.Array]) -> tuple[Any, jax.Array]:
        states, finite = carry
        feedback = query(classifier, batch_loss(attack, trials), states.point)
        finite &= jax.vmap(lambda gradient: jnp.isfinite(gradient).all())(feedback.gradient)
        return jax.vmap(attack.update)(states, trials, feedback), finite

    start = jax.vmap(attack.init)(trials), jnp.ones(len(trials.image), bool)
    with jax.named_scope(ITERATION_SCOPE):
        states, finite = jax.lax.fori_loop(0, attack.steps, step, start)
    return jax.vmap(jnp.where, (0, 0, None))(finite, states.point, jnp.nan)


def example_keys(key: jax.Array, examples: jax.Array) -> jax.Array:
    """Derives a key from each example's index, so that its randomness does not depend on batch or device."""
    return jax.vmap(jax.random.fold_in, (None, 0))(key, examples)
