"""What an attack is: a rule that says, for one example, which point to try next.

An attack never calls the model and never declares success. A driver does both: `run_steps` for training, and
`arobust.evaluation.driver` for evaluation.
"""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from arobust.attacks.pytrees import pytree
from arobust.attacks.threats import Image, ThreatModel, require_norm

T = TypeVar("T")


class Trial(NamedTuple):
    """One attempt on one example. `target` is what the loss needs besides the label, such as a class to reach."""

    image: Image
    label: jax.Array
    target: jax.Array
    key: jax.Array


class Feedback(NamedTuple):
    """The model's answer at the point that the attack asked for. `gradient` is the loss's, or None."""

    logits: Float[Array, " classes"]
    loss: Float[Array, ""]
    gradient: Any


@pytree
class Attack(abc.ABC):
    """A state is a pytree of fixed shapes, with a `point` to query and a count of the `step`s taken."""

    threat: ThreatModel
    steps: Any
    # For each query of a round, whether it needs the gradient. All slots of a batch go through them in step.
    queries: ClassVar[tuple[bool, ...]] = (True,)
    norms: ClassVar[tuple[str, ...] | None] = None

    def __post_init__(self) -> None:
        # JAX also rebuilds pytrees around placeholders, which are not threat models.
        if self.norms is not None and isinstance(self.threat, ThreatModel):
            require_norm(self.threat, self.norms, f"The attack {type(self).__name__}")

    @abc.abstractmethod
    def init(self, trial: Trial) -> Any:
        """The state that holds the first point."""

    @abc.abstractmethod
    def loss(self, logits: Float[Array, " classes"], trial: Trial) -> Float[Array, ""]:
        """The value to maximise."""

    @abc.abstractmethod
    def update(self, state: Any, trial: Trial, feedback: Feedback) -> Any:
        """The state that holds the next point."""

    def is_last(self, state: Any) -> jax.Array:
        """Whether this state's point is the last one to try."""
        return state.step >= self.steps

    @property
    def rounds(self) -> Any:
        """How many a whole trial takes."""
        return self.steps + 1


def choose(condition: jax.Array, if_true: T, if_false: T) -> T:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def query(
    classifier: Callable[[jax.Array], jax.Array],
    attack: Attack,
    points: Array,
    trials: Trial,
    with_gradient: bool = True,
) -> Feedback:
    """Puts a batch of points through the model."""

    def total(points: jax.Array) -> tuple[jax.Array, Feedback]:
        logits = classifier(points).astype(jnp.float32)
        losses = jax.vmap(attack.loss)(logits, trials)
        # A sum, not a mean, so that an example's gradient does not depend on the batch size.
        return losses.sum(), Feedback(logits, losses, None)

    if not with_gradient:
        return total(points)[1]
    gradient, feedback = jax.grad(total, has_aux=True)(points)
    return feedback._replace(gradient=gradient)


def run_steps(classifier: Callable[[jax.Array], jax.Array], attack: Attack, trials: Trial) -> jax.Array:
    """Takes every step on a batch in one compiled loop, and returns the last points.

    An example that met a non-finite gradient comes back as NaN, so that it cannot pass for a failed attack.
    """

    def step(_: jax.Array, carry: tuple[Any, jax.Array]) -> tuple[Any, jax.Array]:
        states, finite = carry
        feedback = query(classifier, attack, states.point, trials)
        finite &= jax.vmap(lambda gradient: jnp.isfinite(gradient).all())(feedback.gradient)
        return jax.vmap(attack.update)(states, trials, feedback), finite

    start = jax.vmap(attack.init)(trials), jnp.ones(len(trials.image), bool)
    states, finite = jax.lax.fori_loop(0, attack.steps, step, start)
    return jax.vmap(jnp.where, (0, 0, None))(finite, states.point, jnp.nan)


def example_keys(key: jax.Array, examples: jax.Array) -> jax.Array:
    """A key for each example index, whichever slot or device it lands on."""
    return jax.vmap(jax.random.fold_in, (None, 0))(key, examples)
